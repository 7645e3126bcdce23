#include "layers/context/query_blocks.h"

#include <gtest/gtest.h>

#include <random>

namespace {

using shardwise::detail::BlockRules;
using shardwise::detail::QueryBlock;

TEST(QueryBlocks, CoverEachQueryOnceWithJustTheKeysThatItsBlockSees) {
  std::mt19937 random(0);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  for (int round = 0; round < 2000; ++round) {
    std::vector<shardwise::detail::Run> runs;
    std::vector<int64_t> positions;
    int64_t length = 0;
    for (int run = 0; run < 3; ++run) {
      runs.push_back({length += below(2) * below(9), std::ssize(positions), below(9)});
      for (int64_t i = 0; i < runs.back().length; ++i) positions.push_back(length++);
    }
    const bool causal = below(4) > 0;
    const BlockRules rules{length + below(3), causal, causal ? below(2) * below(20) : 0,
                           below(2) == 0, 1 + below(5)};
    int64_t next = 0;
    for (const QueryBlock& block : query_blocks(runs, rules)) {
      const auto [whole, local, rows] = block.queries;
      ASSERT_EQ(local, next);
      ASSERT_GT(rows, 0);
      for (int64_t row = 0; row < rows; ++row) EXPECT_EQ(positions.at(next++), whole + row);
      const int64_t window = rules.window > 0 ? rules.window : rules.length;
      EXPECT_EQ(block.first_key, causal ? std::max<int64_t>(0, whole + 1 - window) : 0);
      EXPECT_EQ(block.first_key + block.keys, causal ? whole + rows : rules.length);
      EXPECT_EQ(block.kind == QueryBlock::kFull, !causal);
      EXPECT_TRUE(block.kind != QueryBlock::kCausal || whole + rows <= window);
      const bool is_fused = rules.has_fused_code && block.kind != QueryBlock::kMasked;
      EXPECT_TRUE(is_fused || rows <= rules.max_rows);
    }
    EXPECT_EQ(next, std::ssize(positions));
  }
}

}  // namespace
