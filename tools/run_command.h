#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardwise::tools {

struct RunOptions {
  int ranks = 1;  // on this host
  std::optional<int> nodes;
  std::optional<int> node_rank;
  std::string master_address;
  uint16_t master_port = 0;
  /// After a stop signal, the time for ranks to save their work. A second signal ends it.
  double shutdown_seconds = 30;
  bool bind = true;
  bool label = true;
  std::vector<std::string> command;

  int host_count() const { return nodes.value_or(1); }
  int host() const { return node_rank.value_or(0); }
};

/// `shardwise run`. Returns its exit code.
int run_job(RunOptions options);

}  // namespace shardwise::tools
