#include "layers/linear/matmul.h"

#include <ATen/Context.h>
#include <ATen/Functions.h>
#include <ATen/autocast_mode.h>

namespace shardwise::detail {
namespace {

using at::Tensor;

// One token's product is bound by how fast the weight arrives from memory. MKL reads a few
// neighbouring rows at once, and the processor's prefetcher has to start again at each row. So the
// weight is cut into bands of consecutive rows, and a batched product takes one row of each band at
// a time. That reads a few long streams instead.
constexpr int64_t kBands = 4;
/// Shorter rows are not worth a call each, and a smaller weight is probably in the cache.
constexpr int64_t kMinBandedWidth = 256;
constexpr int64_t kMinBandedValues = 1 << 17;

bool suits_bands(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto dtype = x.scalar_type();
  const auto matches = [&](const Tensor& t) { return t.is_cpu() && t.scalar_type() == dtype; };
  return x.numel() == weight.size(1) && x.numel() >= kMinBandedWidth &&
         weight.numel() >= kMinBandedValues && weight.size(0) >= kBands && weight.is_contiguous() &&
         (dtype == at::kFloat || dtype == at::kDouble) && matches(x) && matches(weight) &&
         (!bias.defined() || matches(bias)) && at::hasMKL() &&
         !at::autocast::is_autocast_enabled(at::kCPU);
}

}  // namespace

Tensor forward_matmul(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  return at::linear(x, weight, bias);
}

void forward_matmul_out(Tensor out, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  at::mm_out(out, x, weight.t());
  if (bias.defined()) out.add_(bias);
}

Tensor inference_matmul(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (!suits_bands(x, weight, bias)) return forward_matmul(x, weight, bias);
  const int64_t width = weight.size(1);
  const int64_t rows = weight.size(0) / kBands;  // of a band
  const Tensor token = x.contiguous().view({width});
  const Tensor bands = weight.as_strided({rows, width, kBands}, {width, 1, rows * width});
  Tensor y = at::bmm(token.expand({rows, 1, width}), bands).permute({2, 0, 1}).flatten();
  if (y.numel() < weight.size(0)) y = at::cat({y, weight.slice(0, y.numel()).mv(token)});
  if (bias.defined()) y.add_(bias);
  at::DimVector shape(x.sizes());
  shape.back() = weight.size(0);
  return at::_unsafe_view(y, shape);
}

Tensor input_grad_matmul(const Tensor& output_grad, const Tensor& weight) {
  return output_grad.mm(weight.conj());
}

void input_grad_matmul_out(const Tensor& out, const Tensor& output_grad, const Tensor& weight) {
  out.addmm_(output_grad, weight.conj(), /*beta=*/0);
}

Tensor weight_grad_matmul(const Tensor& output_grad, const Tensor& x) {
  return output_grad.t().mm(x.conj());
}

void weight_grad_matmul_out(const Tensor& out, const Tensor& output_grad, const Tensor& x,
                            bool accumulate) {
  if (out.dtype() == x.dtype()) {
    out.addmm_(output_grad.t(), x.conj(), /*beta=*/accumulate ? 1 : 0);
  } else {
    (accumulate ? out : out.zero_()).add_(weight_grad_matmul(output_grad, x));
  }
}

}  // namespace shardwise::detail
