#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace shardwise::detail {

/// This process's rank and the job's address, as read from the launcher's environment variables.
struct Launch {
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank;
  std::string master_address;
  uint16_t master_port = 0;
  /// Whether the launcher serves the store. If not, rank 0 does.
  bool launcher_serves_store = false;
  /// Whether it also says there when a rank has ended. See `kExitedKey`.
  bool launcher_reports_exits = false;
  /// Keeps this job's keys apart from another's in the same store.
  std::string job_id;
};

/// Gives an environment variable's value, or null.
using Variables = std::function<const char*(const char*)>;

/// Reads one launcher's variables: the first that is present of RANK and WORLD_SIZE (torchrun,
/// `shardwise run`), Open MPI, MPICH and a Slurm step. An inner launcher inherits an outer one's
/// variables, hence the order. Empty without a launcher. Throws `ConfigError`.
std::optional<Launch> detect_launch(const Variables& variables);

}  // namespace shardwise::detail
