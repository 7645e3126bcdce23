#pragma once

#include <ATen/core/Tensor.h>

#include "layers/linear/linear_operands.h"
#include "shardwise/parallel/group.h"

// The autograd function that dense, column and row layers all run.
namespace shardwise::detail {

/// How a rank keeps its part of a product that `group` sums. Under `reduce_in_float32`, 16-bit
/// parts stay in float32, so that the sum is rounded once, as in one process.
Sums partial_sums(const at::Tensor& x, const at::Tensor& weight, const Group& group);

/// Whether a column layer's input gets a gradient whose parts are summed before they are rounded.
bool sums_gradient_in_float32(const at::Tensor& x, const at::Tensor& weight, const Group& group);

/// `linear(x, weight, bias)` and the adapters' outputs, with a whole weight or this rank's shard.
/// It communicates only for a weight that is split over `data`.
at::Tensor local_linear(const at::Tensor& x, const LinearOperands& operands);

/// The sum of the ranks' outputs without the bias, plus the bias. With a `sequence_dim`, it is this
/// rank's part of that sum.
at::Tensor row_linear(const at::Tensor& x, const LinearOperands& operands, const Group& group,
                      std::optional<int64_t> sequence_dim);

/// `local_linear` of `copy_to(x)`. With a `sequence_dim` it is that of `all_gather_with_grad(x)`,
/// except that only the shard is kept for backward, which all-gathers it again to save memory. On
/// Gloo and NCCL, these collectives run during the matrix products.
at::Tensor column_linear(const at::Tensor& x, const LinearOperands& operands, const Group& group,
                         std::optional<int64_t> sequence_dim);

}  // namespace shardwise::detail
