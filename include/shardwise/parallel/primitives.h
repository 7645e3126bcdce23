#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/parallel/collectives.h"

/// Differentiable collectives. Each one's backward is another of them, so higher derivatives work.
/// In a group of one they return `x` itself.
namespace shardwise {

/// Forward: identity, as a view. Backward: all-reduce. (Megatron-LM's f.)
/// Use it on a replicated activation or parameter if each rank does something different with it.
at::Tensor copy_to(const at::Tensor& x, const Group& group);

/// Forward: all-reduce. Backward: identity. (Megatron-LM's g.)
/// Use it to add up partial sums if all ranks then do the same with the total.
at::Tensor reduce_from(const at::Tensor& x, const Group& group);

/// Forward: take this rank's shard. Backward: all-gather.
/// Use it on a replicated tensor of which each rank keeps only its shard.
at::Tensor split_to(const at::Tensor& x, int64_t dim, const Group& group,
                    const OptionalPartition& partition = {});

/// Forward: all-gather. Backward: take this rank's shard.
/// Use it on shards if all ranks then do the same with the whole tensor. A shard gets no gradient
/// from the other ranks' losses, so over `data` you usually want `all_gather_with_grad`.
at::Tensor gather_from(const at::Tensor& x, int64_t dim, const Group& group,
                       const OptionalPartition& partition = {});

/// Forward: all-gather. Backward: reduce-scatter.
/// Use it on shards if each rank then does something different with the whole tensor, or if the
/// group is `data`, over which gradients are averaged.
at::Tensor all_gather_with_grad(const at::Tensor& x, int64_t dim, const Group& group,
                                const OptionalPartition& partition = {});

/// Forward: reduce-scatter. Backward: all-gather.
/// Use it to add up partial sums if each rank keeps only a shard of the total.
at::Tensor reduce_scatter_with_grad(const at::Tensor& x, int64_t dim, const Group& group,
                                    const OptionalPartition& partition = {});

/// Forward: all-reduce. Backward: all-reduce.
/// Use it to add up partial sums if each rank then does something different with the total, as it
/// does with a batch statistic.
at::Tensor all_reduce_with_grad(const at::Tensor& x, const Group& group);

/// Forward: all-to-all. Backward: the reverse all-to-all.
/// Use it on a tensor that is split along `join_dim`, to split it along `split_dim` instead.
at::Tensor all_to_all_with_grad(const at::Tensor& x, int64_t split_dim, int64_t join_dim,
                                const Group& group, const OptionalPartition& split = {},
                                const OptionalPartition& joined = {});

/// Forward: `all_to_all_uneven`. Backward: each slice's gradient goes back to its sender.
Received all_to_all_uneven_with_grad(const at::Tensor& x, int64_t dim, const Partition& sent,
                                     const Group& group);

/// Forward: `shift` by `offset`. Backward: `shift` by `-offset`.
/// Either all ranks' `x` needs a gradient, or none does.
at::Tensor shift_with_grad(const at::Tensor& x, int offset, const Group& group);

}  // namespace shardwise
