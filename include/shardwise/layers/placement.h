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
  /// The ranks that hold the parts, in the order of `partition`.
  Group group;
  /// For a fused tensor (q/k/v): the proportions of its parts. Each part is divided on its own,
  /// and a rank holds its share of each, one after another.
  std::vector<int64_t> segments = {};
};

/// How a tensor is divided. It is replicated over every axis that no split covers.
using Placement = std::vector<Split>;

/// A module that holds shards derives from this, so that whole-model calls know of them.
///
///     std::map<std::string, sw::Placement> placements() const override {
///       return {{"table", {{0, rows, group}}}};
///     }
struct Sharded {
  /// By the name of the parameter or buffer, which may reach into a child: "conv.weight".
  virtual std::map<std::string, Placement> placements() const = 0;

  Sharded() = default;
  Sharded(const Sharded&) = default;
  Sharded& operator=(const Sharded&) = default;
  virtual ~Sharded() = default;
};

/// A detached copy of this rank's part of `whole`. It does not communicate.
at::Tensor local_part(const at::Tensor& whole, const Placement& placement);

/// The whole tensor, detached, from each rank's part. A collective call on each split's group.
at::Tensor whole_tensor(const at::Tensor& local, const Placement& placement);

}  // namespace shardwise
