#pragma once

#include "layers/future.h"
#include "parallel/groups/communicator.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise::detail {

/// A column layer's collectives on its input and on the input's gradient.
struct InputCollectives {
  /// Async calls are not differentiable, so a backward pass that builds a graph does not use them.
  bool overlaps() const { return group.communicator().overlaps() && !c10::GradMode::is_enabled(); }

  /// The whole input, from what this rank was given.
  Future gather(const at::Tensor& x) const {
    if (!sequence) return ready(copy_to(x, group));
    return overlaps() ? when_done(all_gather_async(x, dim, group, sequence))
                      : ready(all_gather_with_grad(x, dim, group, sequence));
  }

  /// The gradient of what this rank was given, from its partial gradient of the whole input.
  Future reduce(const at::Tensor& partial) const {
    if (!sequence) {
      return overlaps() ? when_done(all_reduce_async_(partial, group))
                        : ready(reduce_from(partial, group));
    }
    return overlaps() ? when_done(reduce_scatter_async(partial, dim, group, sequence))
                      : ready(reduce_scatter_with_grad(partial, dim, group, sequence));
  }

  int64_t dim;
  Group group;
  OptionalPartition sequence;  // each rank's length along `dim`; none if the input is whole
};

}  // namespace shardwise::detail
