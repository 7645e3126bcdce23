#pragma once

#include <ATen/core/Tensor.h>

// The three matrix products of every Linear, the fused loss's included. Apart from the inference
// steps, no other file multiplies by a Linear's weight. `weight` is `[out, in]`, and an undefined
// `bias` is skipped. With float32 or float64 operands, `weight` may be int8 codes, whose scales the
// caller applies.
//
// The plain forms are differentiable, which gives higher derivatives. The `_out` forms write into
// a tensor that the caller owns, which may be row-major or column-major, and may be float32 for
// 16-bit operands.
namespace shardwise::detail {

/// Whether a product of 16-bit operands is rounded to their dtype, or stays in float32.
enum class Sums { Rounded, Float32 };

/// All dimensions but the last as one.
at::Tensor as_rows(const at::Tensor& x);
/// `rows` with the leading dimensions of `like`.
at::Tensor from_rows(const at::Tensor& rows, const at::Tensor& like);

/// The output: `[..., in]` to `[..., out]`.
at::Tensor forward_matmul(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);
/// The same in float32, for 16-bit operands and without a bias.
at::Tensor float32_forward_matmul(const at::Tensor& x, const at::Tensor& weight);
void forward_matmul_out(const at::Tensor& out, const at::Tensor& x, const at::Tensor& weight,
                        const at::Tensor& bias);

/// The input's gradient `[rows, in]`, from the output's `[rows, out]`.
at::Tensor input_grad_matmul(const at::Tensor& output_grad, const at::Tensor& weight, Sums sums);
void input_grad_matmul_out(const at::Tensor& out, const at::Tensor& output_grad,
                           const at::Tensor& weight);

/// The weight's gradient `[out, in]`, from the output's `[rows, out]` and the input `[rows, in]`.
at::Tensor weight_grad_matmul(const at::Tensor& output_grad, const at::Tensor& x,
                              Sums sums = Sums::Rounded);
/// Adds to `out` if `accumulate` is set.
void weight_grad_matmul_out(const at::Tensor& out, const at::Tensor& output_grad,
                            const at::Tensor& x, bool accumulate);

/// Adds the weight's gradient to `weight.grad()`, in place where that is possible.
void accumulate_weight_grad(const at::Tensor& weight, const at::Tensor& output_grad,
                            const at::Tensor& x, Sums sums);

/// `sum + a b`, for a contiguous `sum` that may be float32 for 16-bit operands. It overwrites `sum`
/// unless a derivative is being recorded.
at::Tensor add_matmul(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b);

}  // namespace shardwise::detail
