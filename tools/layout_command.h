#pragma once

#include <optional>
#include <ostream>
#include <string>

namespace shardwise::tools {

struct LayoutOptions {
  std::string file;
  int ranks = 1;
  bool json = false;
  std::optional<int> micro_batches;
};

/// `shardwise layout`. Throws `ConfigError` if the layout is wrong or does not fit.
void print_layout(const LayoutOptions& options, std::ostream& out);

}  // namespace shardwise::tools
