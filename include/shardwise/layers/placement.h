#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <string>
#include <vector>

#include "shardwise/parallel/group.h"
#include "shardwise/parallel/partition.h"

namespace shardwise {

/// One dimension of a tensor, divided among one group.
struct Split {
  /// The dimension that is divided. A negative one counts from the end.
  int64_t dim;
  /// Each rank's length along `dim`.
  Partition partition;
  /// The ranks that hold the shards, in the order of `partition`.
  Group group;
  /// For a fused tensor (q/k/v): the proportions of its parts. Each part is split separately, and a
  /// rank's shard is its slices of all parts, concatenated.
  std::vector<int64_t> segments = {};
  /// For a fused tensor whose parts are not divided alike: the partition of each part. They must
  /// add up to `partition`, and `segments` may then be left out.
  std::vector<Partition> segment_partitions = {};
};

/// How a tensor is divided. It is replicated over every axis that no split covers. A later split of
/// the same dimension divides this rank's part of the earlier one.
using Placement = std::vector<Split>;

/// Derive a module that holds shards from this class, so that calls such as `save` and
/// `clip_grad_norm` know how its tensors are split.
///
///     std::map<std::string, sw::Placement> placements() const override {
///       return {{"table", {{0, rows, group}}}};
///     }
struct Sharded {
  /// The placement of each sharded parameter or buffer, by its name. A name may refer to a child's
  /// tensor, such as "conv.weight".
  virtual std::map<std::string, Placement> placements() const = 0;

  Sharded() = default;
  Sharded(const Sharded&) = default;
  Sharded& operator=(const Sharded&) = default;
  virtual ~Sharded() = default;
};

/// A detached copy of this rank's shard of `whole`. It does not communicate.
at::Tensor local_part(const at::Tensor& whole, const Placement& placement);

/// All-gathers the shards into a detached whole tensor. All ranks of each split's group call it.
at::Tensor whole_tensor(const at::Tensor& local, const Placement& placement);

}  // namespace shardwise
