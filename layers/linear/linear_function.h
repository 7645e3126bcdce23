#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/parallel/group.h"

// The autograd function that dense, column and row layers all run.
namespace shardwise::detail {

/// `linear(x, weight, bias)` on this rank's shard of a weight that `group` splits. It does not
/// communicate. In a group of one it is the whole dense layer.
at::Tensor local_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                        const Group& group);

/// `local_linear` of `copy_to(x)`. With a `sequence_dim` it is that of `all_gather_with_grad(x)`,
/// except that only the shard is kept for backward, which all-gathers it again to save memory. On
/// Gloo and NCCL, these collectives run during the matrix products.
at::Tensor column_linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                         const Group& group, std::optional<int64_t> sequence_dim);

}  // namespace shardwise::detail
