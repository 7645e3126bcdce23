#pragma once

#include <vector>

#include "parallel/sharding/run.h"

// Which keys each of a rank's queries is multiplied by. It needs no tensors.
namespace shardwise::detail {

/// Consecutive queries that are computed together, and the keys that any of them sees.
struct QueryBlock {
  enum Kind {
    kFull,    // each query sees all those keys
    kCausal,  // each sees the keys from 0 up to its own
    kMasked   // a mask must say which
  };

  Run queries;
  int64_t first_key;
  int64_t keys;
  Kind kind;
};

struct BlockRules {
  int64_t length;  // of the whole sequence
  bool causal;
  int64_t window;       // 0 for none
  bool has_fused_code;  // which takes a full or causal block of any size, without a mask
  int64_t max_rows;     // of any other block
};

/// Covers the queries in `runs`, in their order. No block is empty, and every query sees a key.
inline std::vector<QueryBlock> query_blocks(const std::vector<Run>& runs, const BlockRules& rules) {
  std::vector<Run> joined;
  for (const Run& run : runs) {
    const bool continues =
        !joined.empty() && joined.back().whole + joined.back().length == run.whole;
    if (continues) joined.back().length += run.length;
    if (!continues && run.length > 0) joined.push_back(run);
  }
  const int64_t window = rules.window > 0 ? rules.window : rules.length;
  std::vector<QueryBlock> blocks;
  for (Run rest : joined) {
    while (rest.length > 0) {
      const bool is_fused = rules.has_fused_code && rest.whole < window;
      const int64_t rows = std::min(rest.length, is_fused ? window - rest.whole : rules.max_rows);
      const Run queries{rest.whole, rest.local, rows};
      const int64_t first_key = std::max<int64_t>(0, rest.whole + 1 - window);
      blocks.push_back(!rules.causal
                           ? QueryBlock{queries, 0, rules.length, QueryBlock::kFull}
                           : QueryBlock{queries, first_key, rest.whole + rows - first_key,
                                        is_fused ? QueryBlock::kCausal : QueryBlock::kMasked});
      rest = {rest.whole + rows, rest.local + rows, rest.length - rows};
    }
  }
  return blocks;
}

}  // namespace shardwise::detail
