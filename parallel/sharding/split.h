#pragma once

#include <vector>

#include "parallel/sharding/run.h"
#include "shardwise/layers/placement.h"

// Which indices of a split dimension each rank holds, and checks of placements.
namespace shardwise::detail {

/// 1 for a tensor that is not fused.
size_t segment_count(const Split& split);

/// The runs that `rank` holds, one for each segment.
std::vector<Run> runs_of(const Split& split, int rank);

/// The runs that this rank holds along `dim`, through all splits of that dimension. If there is
/// none, it is one run of `local_length`.
std::vector<Run> runs_along(const Placement& placement, int64_t dim, int64_t local_length);

/// `slice` is the unsharded tensor from `start` on, along `dim`. Copies the part of it that `runs`
/// cover into `shard`.
void copy_runs(const at::Tensor& slice, int64_t dim, int64_t start, const std::vector<Run>& runs,
               const at::Tensor& shard);

/// `joined` is the ranks' shards, concatenated along `dim`. Reorders it segment by segment, which
/// gives the unsharded tensor. It is differentiable.
at::Tensor unfuse(const at::Tensor& joined, int64_t dim, const Split& split);
/// The reverse: reorders the unsharded tensor rank by rank.
at::Tensor fuse(const at::Tensor& whole, int64_t dim, const Split& split);

/// Checks `placement` against a local shape, and returns it with dims counted from the front.
/// `name` is for the `ConfigError`.
Placement checked_placement(const Placement& placement, at::IntArrayRef local,
                            const std::string& name);
/// The same, against the whole tensor's shape.
Placement checked_whole_placement(const Placement& placement, at::IntArrayRef whole,
                                  const std::string& name);

std::vector<int64_t> whole_shape(at::IntArrayRef local, const Placement& placement);

/// Whether both give every rank the same indices of the same dimension.
bool same_split(const Split& one, const Split& other);

/// How many ranks are in both groups. More than one means that they share an axis.
int common_ranks(const Group& one, const Group& other);

/// The ranks of `group` that hold the same shard as this one, by their ranks in it.
std::vector<int> ranks_with_same_shard(const Group& group, const Placement& placement);

/// "replicated", or "dim 0 over tensor [3, 2]".
std::string describe(const Placement& placement);

}  // namespace shardwise::detail
