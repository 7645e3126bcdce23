#include "training/checkpoint/slice_gather.h"

#include <map>

#include "parallel/sharding/replicas.h"
#include "parallel/sharding/split.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise::detail {
namespace {

/// The runs of `slice` that `rank` holds along the split dimension. They are adjacent in its shard.
std::vector<Run> runs_within(const Split& split, int rank, const Slice& slice) {
  return clip_runs(runs_of(split, rank), slice.starts[split.dim], slice.lengths[split.dim]);
}

int64_t total_length(const std::vector<Run>& runs) {
  int64_t length = 0;
  for (const Run& run : runs) length += run.length;
  return length;
}

/// The part of `slice` that this rank holds of `split`, as a slice of its shard.
Slice within_shard(const Split& split, Slice slice) {
  const auto runs = runs_within(split, split.group.rank(), slice);
  slice.starts[split.dim] = runs.empty() ? 0 : runs.front().local;
  slice.lengths[split.dim] = total_length(runs);
  return slice;
}

at::Tensor join_along(const at::Tensor& part, const Split& split, const Slice& slice, int root) {
  std::vector<int64_t> lengths;
  std::map<int64_t, std::pair<int64_t, int64_t>> arrived;  // start in the slice: offset, length
  int64_t offset = 0;
  for (int rank = 0; rank < split.group.size(); ++rank) {
    const auto runs = runs_within(split, rank, slice);
    lengths.push_back(total_length(runs));
    for (const Run& run : runs)
      arrived[run.whole] = {std::exchange(offset, offset + run.length), run.length};
  }
  at::Tensor joined = gather(part, split.dim, root, split.group, Partition::from_sizes(lengths));
  if (!joined.defined() || segment_count(split) == 1 || arrived.empty()) return joined;
  std::vector<at::Tensor> in_order;
  in_order.reserve(arrived.size());
  for (const auto& run : arrived)
    in_order.push_back(joined.narrow(split.dim, run.second.first, run.second.second));
  return at::cat(in_order, split.dim);
}

}  // namespace

at::Tensor gather_slice(const ModelTensor& tensor, const Slice& slice, int writer,
                        const ProcessGroupManager& groups) {
  if (!tensor.is_here() || !tensor.replicas(groups).in_same_replica(groups.world().rank(), writer))
    return {};
  std::vector<Slice> slices = {slice};  // before each split, and after the last
  for (const Split& split : tensor.placement) slices.push_back(within_shard(split, slices.back()));
  at::Tensor part = tensor.tensor.detach();
  for (int64_t dim = 0; dim < part.dim(); ++dim) {
    part = part.narrow(dim, slices.back().starts[dim], slices.back().lengths[dim]);
  }
  for (size_t index = tensor.placement.size(); index-- > 0;) {
    const Split& split = tensor.placement[index];
    const auto& members = split.group.ranks();
    // The root is the member whose shard along this split is the writer's.
    const Replicas of_split({split}, groups);
    const auto root = std::find_if(members.begin(), members.end(), [&](int rank) {
      return of_split.first_holder(rank) == of_split.first_holder(writer);
    });
    part = join_along(part, split, slices[index], static_cast<int>(root - members.begin()));
    if (!part.defined()) break;
  }
  return part;
}

}  // namespace shardwise::detail
