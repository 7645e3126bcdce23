#pragma once

#include <vector>

#include "shardwise/layers/placement.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise::detail {

/// Where a tensor lives on the grid of ranks. Along each axis it is either split, so that the ranks
/// hold different shards, or replicated, so that they hold the same values. A replica is one whole
/// copy of the tensor: the shards of ranks that differ only along the split axes.
///
/// The pipeline axis is special: only some stages hold the tensor, and those hold the same values.
///
/// Every whole-model call asks this class, and none works it out from the placement itself.
/// Ranks are world ranks here.
class Replicas {
 public:
  /// `stages` are those that hold it, in rising order. Without any, the pipeline axis is like the
  /// others.
  Replicas(const Placement& placement, const ProcessGroupManager& groups,
           std::vector<int> stages = {});

  /// The axes of more than one rank over which the tensor is replicated, fastest first.
  const std::vector<Group>& axes() const { return axes_; }
  /// Whether `axis` is one of them.
  bool spans(const Group& axis) const;
  /// The groups in which this rank's shard has copies: `axes`, and the stages that it is tied
  /// across. There are none if this rank's stage does not hold it.
  std::vector<Group> groups() const;
  /// Whether the stage of `rank` holds the tensor.
  bool is_held_by(int rank) const;
  /// How many replicas there are.
  int count() const;

  /// The lowest rank that holds the same shard as `rank`. That rank is part of the first replica.
  int first_holder(int rank) const;
  bool in_same_replica(int one, int other) const {
    return one - first_holder(one) == other - first_holder(other);
  }

 private:
  std::vector<Group> axes_;
  Group pipeline_;
  std::vector<int> stages_;
};

/// The place along `axis` of any world rank.
int index_along(const Group& axis, int rank);
/// Whether `axis`, one of `groups.axes()`, is the pipeline's.
inline bool is_pipeline(const Group& axis, const ProcessGroupManager& groups) {
  return axis.ranks() == groups.pipeline().ranks();
}

}  // namespace shardwise::detail
