#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace shardwise::tools {

/// The CPUs that one rank is pinned to, and its number of intra-op threads.
struct Share {
  std::vector<int> cpus;  // empty if the rank is not pinned
  int threads;
};

/// The CPUs that this process may use, grouped by physical core.
std::vector<std::vector<int>> usable_cores();

/// The CPU quota of this process's cgroups, as a number of CPUs, if they set one.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

/// Gives all ranks equally many cores and threads, because the rounding of some sums depends on the
/// thread count, and replicas must stay identical. Leftover cores are not used.
std::vector<Share> share_cores(const std::vector<std::vector<int>>& cores,
                               std::optional<double> quota, int ranks);

}  // namespace shardwise::tools
