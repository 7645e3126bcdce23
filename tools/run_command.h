#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardwise::tools {

struct RunOptions {
  int ranks = 1;  // on this host
  int nodes = 1;
  int node_rank = 0;
  std::string master_address;
  uint16_t master_port = 0;
  bool bind = true;
  bool label = true;
  std::vector<std::string> command;
};

/// `shardwise run`. Returns its exit code.
int run_job(RunOptions options);

}  // namespace shardwise::tools
