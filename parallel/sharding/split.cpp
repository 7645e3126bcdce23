#include "parallel/sharding/split.h"

#include <ATen/Functions.h>
#include <c10/util/accumulate.h>

#include <ranges>
#include <set>

#include "parallel/collectives/arguments.h"

namespace shardwise::detail {
namespace {

void check_segment_partitions(const Split& split) {
  std::vector<int64_t> left = split.partition.sizes();
  for (const Partition& part : split.segment_partitions) {
    require(part.sizes().size() == left.size(), "the segment partition ", part, " is not for ",
            left.size(), " ranks");
    for (size_t rank = 0; rank < left.size(); ++rank) left[rank] -= part.sizes()[rank];
  }
  require(std::ranges::count(left, 0) == std::ssize(left),
          "the segment partitions do not add up to ", split.partition);
  const auto has_proportion = [&](int64_t segment, const Partition& part) {
    return part.total() * c10::sum_integers(split.segments) == segment * split.partition.total();
  };
  require(split.segments.empty() ||
              std::ranges::equal(split.segments, split.segment_partitions, has_proportion),
          "the segment partitions are not in the proportions [", join(split.segments), "]");
}

void check_segments(const Split& split) {
  for (const int64_t segment : split.segments) require(segment > 0, "segments must be 1 or more");
  if (!split.segment_partitions.empty()) return check_segment_partitions(split);
  const int64_t sum = std::max<int64_t>(1, c10::sum_integers(split.segments));
  for (const int64_t segment : split.segments) {
    for (const int64_t size : split.partition.sizes()) {
      require(size * segment % sum == 0, "a length of ", size, " cannot be in the proportions [",
              join(split.segments), "]; make the partition of whole pieces");
    }
  }
}

void check_independent(const Split& one, const Split& other) {
  require(common_ranks(one.group, other.group) <= 1, "the groups '", one.group.name(), "' and '",
          other.group.name(), "' share an axis; give each split axes of its own");
}

/// `later` divides this rank's part of `earlier`, which is the last split of that dimension.
void check_nested(const Split& earlier, const Split& later) {
  require(std::ssize(earlier.partition.sizes()) == earlier.group.size() &&
              std::ssize(later.partition.sizes()) == later.group.size() &&
              later.partition.total() == earlier.partition.size(earlier.group.rank()),
          "dim ", later.dim, " is split twice, as ", earlier.partition, " and then as ",
          later.partition, "; the later split must divide this rank's part of the earlier one");
}

/// `check(split, length)` compares a split with the length of its dimension. Of the splits of one
/// dimension, it gets the last if `shape` is local, and the first if it is whole.
template <typename Check>
Placement check_placement(Placement placement, at::IntArrayRef shape, const std::string& name,
                          bool is_local, Check check) try {
  for (Split& split : placement) split.dim = wrap_dim(split.dim, shape);
  for (auto split = placement.begin(); split != placement.end(); ++split) {
    const auto has_its_dim = [&](const Split& other) { return other.dim == split->dim; };
    const auto next = std::find_if(split + 1, placement.end(), has_its_dim);
    if (next != placement.end()) check_nested(*split, *next);
    if (is_local ? next == placement.end() : std::none_of(placement.begin(), split, has_its_dim))
      check(*split, shape[split->dim]);
    check_segments(*split);
    std::for_each(placement.begin(), split,
                  [&](const Split& earlier) { check_independent(earlier, *split); });
  }
  return placement;
} catch (const InvalidArgument& invalid) {
  throw ConfigError(concat(name, " has the shape ", shape,
                           ", which does not fit its placement: ", invalid.what()));
}

/// All ranks' runs that are not empty, where `local` counts through the concatenated shards.
std::vector<Run> joined_runs(const Split& split) {
  std::vector<Run> all;
  int64_t before = 0;
  for (int rank = 0; rank < split.group.size(); ++rank) {
    for (const Run& run : runs_of(split, rank)) {
      if (run.length > 0) all.push_back({run.whole, before + run.local, run.length});
    }
    before += split.partition.size(rank);
  }
  return all;
}

/// Moves each of `runs`, which cover `x` in its own order, from `local` to `whole`.
at::Tensor reorder(const at::Tensor& x, int64_t dim, const std::vector<Run>& runs) {
  if (std::ranges::is_sorted(runs, {}, &Run::whole)) return x;
  std::vector<int64_t> lengths(runs.size());
  std::ranges::transform(runs, lengths.begin(), &Run::length);
  const auto parts = x.split_with_sizes(lengths, dim);
  std::map<int64_t, at::Tensor> by_place;
  for (size_t i = 0; i < runs.size(); ++i) by_place[runs[i].whole] = parts[i];
  const auto ordered = std::views::values(by_place);
  return at::cat(std::vector(ordered.begin(), ordered.end()), dim);
}

}  // namespace

size_t segment_count(const Split& split) {
  return std::max({size_t{1}, split.segments.size(), split.segment_partitions.size()});
}

std::vector<Run> runs_of(const Split& split, int rank) {
  const Partition& partition = split.partition;
  if (segment_count(split) == 1) return {{partition.offset(rank), 0, partition.size(rank)}};
  std::vector<Run> runs;
  if (!split.segment_partitions.empty()) {
    int64_t whole = 0, local = 0;
    for (const Partition& part : split.segment_partitions) {
      runs.push_back({whole + part.offset(rank), local, part.size(rank)});
      whole += part.total();
      local += part.size(rank);
    }
    return runs;
  }
  const int64_t sum = c10::sum_integers(split.segments);
  int64_t before = 0;  // the proportions of the earlier segments
  for (const int64_t segment : split.segments) {
    runs.push_back({(partition.total() * before + partition.offset(rank) * segment) / sum,
                    partition.size(rank) * before / sum, partition.size(rank) * segment / sum});
    before += segment;
  }
  return runs;
}

std::vector<Run> runs_along(const Placement& placement, int64_t dim, int64_t local_length) {
  std::optional<std::vector<Run>> runs;
  for (const Split& split : placement) {
    if (split.dim != dim) continue;
    const std::vector<Run> own = runs_of(split, split.group.rank());
    runs = runs ? nest_runs(*runs, own) : own;
  }
  return runs.value_or(std::vector<Run>{{0, 0, local_length}});
}

void copy_runs(const at::Tensor& slice, int64_t dim, int64_t start, const std::vector<Run>& runs,
               const at::Tensor& shard) {
  for (const Run& run : clip_runs(runs, start, slice.size(dim))) {
    shard.narrow(dim, run.local, run.length).copy_(slice.narrow(dim, run.whole, run.length));
  }
}

at::Tensor unfuse(const at::Tensor& joined, int64_t dim, const Split& split) {
  return reorder(joined, dim, joined_runs(split));
}

at::Tensor fuse(const at::Tensor& whole, int64_t dim, const Split& split) {
  std::vector<Run> runs = inverted(joined_runs(split));
  std::ranges::sort(runs, {}, &Run::local);
  return reorder(whole, dim, runs);
}

Placement checked_placement(const Placement& placement, at::IntArrayRef local,
                            const std::string& name) {
  return check_placement(placement, local, name, true, [](const Split& split, int64_t length) {
    check_partition_to_join(split.partition, length, split.group.rank(), split.group.size());
  });
}

Placement checked_whole_placement(const Placement& placement, at::IntArrayRef whole,
                                  const std::string& name) {
  return check_placement(placement, whole, name, false, [](const Split& split, int64_t length) {
    partition_to_split(split.partition, length, split.group.size());
  });
}

std::vector<int64_t> whole_shape(at::IntArrayRef local, const Placement& placement) {
  std::vector<int64_t> shape = local.vec();
  // Of several splits of one dimension, the first has the whole length.
  for (const Split& split : std::views::reverse(placement))
    shape[split.dim] = split.partition.total();
  return shape;
}

bool same_split(const Split& one, const Split& other) {
  return one.dim == other.dim && one.partition == other.partition &&
         one.group.ranks() == other.group.ranks() && one.segments == other.segments &&
         one.segment_partitions == other.segment_partitions;
}

int common_ranks(const Group& one, const Group& other) {
  if (one.size() == 1 || other.size() == 1) return 1;  // `Group{}` does not know its world rank
  return static_cast<int>(std::count_if(one.ranks().begin(), one.ranks().end(), [&](int rank) {
    return std::binary_search(other.ranks().begin(), other.ranks().end(), rank);
  }));
}

// The ranks of a group lie on a grid. So if two ranks have the same place along some of its axes,
// each is as far from the first rank of its own group along those axes.
std::vector<int> ranks_with_same_shard(const Group& group, const Placement& placement) {
  const int own = group.ranks()[group.rank()];
  std::vector<int> kept = group.ranks();
  for (const Split& split : placement) {
    if (common_ranks(split.group, group) == 1) continue;
    std::vector<int> differing;  // from this rank along the split's axes alone
    std::ranges::set_intersection(kept, split.group.ranks(), std::back_inserter(differing));
    std::set<int> left(kept.begin(), kept.end());
    for (kept.clear(); !left.empty();) {
      const int shift = *left.begin() - differing.front();
      for (const int rank : differing) left.erase(rank + shift);
      kept.push_back(own + shift);
    }
  }
  for (int& rank : kept) {
    rank = static_cast<int>(std::ranges::lower_bound(group.ranks(), rank) - group.ranks().begin());
  }
  return kept;
}

std::string describe(const Placement& placement) {
  std::vector<std::string> splits;
  for (const Split& split : placement) {
    splits.push_back(concat("dim ", split.dim, " over ", split.group.name(), " ", split.partition));
    if (!split.segments.empty()) splits.back() += " fused " + join(split.segments, ":");
    if (!split.segment_partitions.empty()) splits.back() += " as " + join(split.segment_partitions);
  }
  return splits.empty() ? "replicated" : join(splits);
}

}  // namespace shardwise::detail
