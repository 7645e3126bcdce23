#include "parallel/sharding/run.h"

#include <map>

#include "support/errors.h"

namespace {

using shardwise::detail::clip_runs;
using Runs = std::vector<shardwise::detail::Run>;

/// Each index of the whole that `runs` cover, with its index in the shard.
std::map<int64_t, int64_t> indices_of(const Runs& runs) {
  std::map<int64_t, int64_t> indices;
  for (const auto& run : runs) {
    for (int64_t i = 0; i < run.length; ++i) indices[run.whole + i] = run.local + i;
  }
  return indices;
}

TEST(ClipRuns, KeepsExactlyTheIndicesInEverySlice) {
  const Runs runs = {{2, 0, 3}, {7, 3, 0}, {9, 3, 2}};
  for (int64_t start = 0; start < 13; ++start) {
    for (int64_t length = 0; length < 13; ++length) {
      std::map<int64_t, int64_t> expected;
      for (const auto& [whole, local] : indices_of(runs)) {
        if (whole >= start && whole < start + length) expected[whole - start] = local;
      }
      const Runs clipped = clip_runs(runs, start, length);
      EXPECT_EQ(indices_of(clipped), expected) << length << " from " << start;
      for (const auto& run : clipped) EXPECT_GT(run.length, 0);
    }
  }
}

TEST(Runs, ANestedRunMaySpanTwoSegments) {
  // A shard of the indices 2, 3 and 10, 11, 12, of which an inner split takes the middle three.
  const auto runs = shardwise::detail::nest_runs({{2, 0, 2}, {10, 2, 3}}, {{1, 0, 3}});
  ASSERT_EQ(runs.size(), 2U);
  EXPECT_EQ(std::tuple(runs[0].whole, runs[0].local, runs[0].length), std::tuple(3, 0, 1));
  EXPECT_EQ(std::tuple(runs[1].whole, runs[1].local, runs[1].length), std::tuple(10, 1, 2));
}

}  // namespace
