#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace shardwise::tools {

/// One rank's part of the machine.
struct Share {
  std::vector<int> cpus;  // empty when there are too few to divide
  int threads;
};

/// The processors that this process may use, as physical cores with their hardware threads.
std::vector<std::vector<int>> usable_cores();

/// The processors' worth of time that this process's control groups allow, if they set a limit.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

/// Gives every rank as many cores and threads as any other: some sums round by thread count, and
/// replicas must round alike. Cores that do not divide are left free.
std::vector<Share> share_cores(const std::vector<std::vector<int>>& cores,
                               std::optional<double> quota, int ranks);

}  // namespace shardwise::tools
