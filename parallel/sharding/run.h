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

/// The same runs, seen from the shard.
inline std::vector<Run> inverted(std::vector<Run> runs) {
  for (Run& run : runs) std::swap(run.whole, run.local);
  return runs;
}

/// `inner` are runs of the shard that `outer` makes up. Returns them as runs of the unsharded
/// tensor.
inline std::vector<Run> nest_runs(const std::vector<Run>& outer, const std::vector<Run>& inner) {
  std::vector<Run> nested;
  for (const Run& part : inner) {
    for (const Run& run : inverted(clip_runs(inverted(outer), part.whole, part.length))) {
      nested.push_back({run.whole, part.local + run.local, run.length});
    }
  }
  return nested;
}

}  // namespace shardwise::detail
