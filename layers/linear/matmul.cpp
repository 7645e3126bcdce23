// One token's product is bound by how fast the weight arrives from memory. MKL reads a few
// neighbouring rows at once, and the processor's prefetcher has to start anew at each. Here the
// weight is cut into bands, and a batched product takes one row of each band at a time, so that it
// reads a few long streams instead.

#include "layers/linear/matmul.h"

#include <ATen/Context.h>
#include <ATen/Functions.h>
#include <ATen/autocast_mode.h>

namespace shardwise::detail {
namespace {

using at::Tensor;

constexpr int64_t kBands = 4;
/// Shorter rows do not repay a call each, and a smaller weight may well be in the cache.
constexpr int64_t kLeastWidth = 256;
constexpr int64_t kLeastValues = 1 << 17;

bool suits_bands(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const auto dtype = x.scalar_type();
  const auto is_plain = [&](const Tensor& t) {
    return t.is_cpu() && t.scalar_type() == dtype &&
           !(t.requires_grad() && c10::GradMode::is_enabled());
  };
  return x.numel() == weight.size(1) && x.numel() >= kLeastWidth &&
         weight.numel() >= kLeastValues && weight.size(0) >= kBands && weight.is_contiguous() &&
         (dtype == at::kFloat || dtype == at::kDouble) && is_plain(x) && is_plain(weight) &&
         (!bias.defined() || is_plain(bias)) && at::hasMKL() &&
         !at::autocast::is_autocast_enabled(at::kCPU);
}

}  // namespace

Tensor local_matmul(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (!suits_bands(x, weight, bias)) return at::linear(x, weight, bias);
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

}  // namespace shardwise::detail
