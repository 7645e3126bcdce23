#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/parallel/group.h"
#include "shardwise/parallel/partition.h"

/// Differentiable collectives. Each one's backward is another of them, so higher derivatives work.
/// In a group of one they return `x` itself.
namespace shardwise {

/// Forward: the same values, as a view. Backward: sum.
/// For a replicated tensor, activation or parameter, that enters work which differs by rank.
at::Tensor copy_to(const at::Tensor& x, const Group& group);

/// Forward: sum. Backward: the same values.
/// For partial results that join, when all ranks go on alike.
at::Tensor reduce_from(const at::Tensor& x, const Group& group);

/// Forward: this rank's slice. Backward: gather.
/// For a replicated tensor that is dealt out.
at::Tensor split_to(const at::Tensor& x, int64_t dim, const Group& group,
                    const OptionalPartition& partition = {});

/// Forward: gather. Backward: this rank's slice.
/// For shards that join, when all ranks go on alike. It keeps only the local gradient, so over
/// `data` it is rarely what a loss needs: see `all_gather_with_grad`.
at::Tensor gather_from(const at::Tensor& x, int64_t dim, const Group& group,
                       const OptionalPartition& partition = {});

/// Forward: gather. Backward: reduce-scatter.
/// For shards that join, when the ranks go on differently or their gradients are averaged.
at::Tensor all_gather_with_grad(const at::Tensor& x, int64_t dim, const Group& group,
                                const OptionalPartition& partition = {});

/// Forward: reduce-scatter. Backward: gather.
/// For partial results that join into shards.
at::Tensor reduce_scatter_with_grad(const at::Tensor& x, int64_t dim, const Group& group,
                                    const OptionalPartition& partition = {});

/// Forward: sum. Backward: sum.
/// For a sum after which the ranks go on differently, such as a batch statistic.
at::Tensor all_reduce_with_grad(const at::Tensor& x, const Group& group);

/// Forward: `all_to_all`. Backward: the reverse.
/// For a split that moves from `join_dim` to `split_dim`.
at::Tensor all_to_all_with_grad(const at::Tensor& x, int64_t split_dim, int64_t join_dim,
                                const Group& group, const OptionalPartition& split = {},
                                const OptionalPartition& joined = {});

}  // namespace shardwise
