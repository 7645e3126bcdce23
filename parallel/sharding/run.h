#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace shardwise::detail {

/// `length` consecutive indices along one dimension. They start at `whole` in the unsharded tensor,
/// and at `local` in a rank's shard.
struct Run {
  int64_t whole;
  int64_t local;
  int64_t length;
};

/// The parts of `runs` that lie in a slice of the unsharded tensor: the `length` indices from
/// `start` on. In the result, `whole` counts from `start`, and no run is empty.
inline std::vector<Run> clip_runs(const std::vector<Run>& runs, int64_t start, int64_t length) {
  std::vector<Run> clipped;
  for (const Run& run : runs) {
    const int64_t first = std::max(run.whole, start);
    const int64_t end = std::min(run.whole + run.length, start + length);
    if (first < end) clipped.push_back({first - start, run.local + first - run.whole, end - first});
  }
  return clipped;
}

}  // namespace shardwise::detail
