#pragma once

#include <ATen/core/Tensor.h>

// The three matrix products of every Linear, the fused loss's included. No other file multiplies by
// a Linear's weight. `weight` is `[out, in]`, and an undefined `bias` is skipped.
//
// The plain forms are differentiable, which gives higher derivatives. The `_out` forms write into
// a tensor that the caller owns, and may be row-major or column-major.
namespace shardwise::detail {

/// The output: `[..., in]` to `[..., out]`.
at::Tensor forward_matmul(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);
void forward_matmul_out(at::Tensor out, const at::Tensor& x, const at::Tensor& weight,
                        const at::Tensor& bias);
/// The output where no gradient is needed. One token on the CPU is faster this way, but is summed
/// in another order than `at::linear`'s.
at::Tensor inference_matmul(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

/// The input's gradient `[rows, in]`, from the output's `[rows, out]`.
at::Tensor input_grad_matmul(const at::Tensor& output_grad, const at::Tensor& weight);
void input_grad_matmul_out(const at::Tensor& out, const at::Tensor& output_grad,
                           const at::Tensor& weight);

/// The weight's gradient `[out, in]`, from the output's `[rows, out]` and the input `[rows, in]`.
at::Tensor weight_grad_matmul(const at::Tensor& output_grad, const at::Tensor& x);
/// Adds to `out` if `accumulate` is set. `out` may have a wider dtype than the operands.
void weight_grad_matmul_out(const at::Tensor& out, const at::Tensor& output_grad,
                            const at::Tensor& x, bool accumulate);

}  // namespace shardwise::detail
