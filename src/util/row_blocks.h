#pragma once

#include <algorithm>
#include <cstdint>

namespace shardwise::detail {

/// How many rows of this width to draw, convert or compare at a time, so that no copy of a whole
/// weight is needed. A block of float32 takes about a mebibyte.
inline int64_t rows_in_a_block(int64_t width) {
  return std::max<int64_t>(1, (1 << 18) / std::max<int64_t>(1, width));
}

}  // namespace shardwise::detail
