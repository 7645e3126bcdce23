#pragma once

#include <cstdint>
#include <vector>

namespace shardwise::detail {

/// How many consecutive layers each stage gets, so that the costliest stage is as cheap as it can
/// be, and the others are as even as they can be. Each gets one or more, so there must be enough.
std::vector<int64_t> balance_layers(const std::vector<double>& costs, int stages);

}  // namespace shardwise::detail
