#include "layers/tiles/conv_weight_grad.h"

#include <ATen/Functions.h>
#include <ATen/Version.h>

#include "launch/chosen_kernels.h"
#include "layers/cpu_operator.h"
#include "layers/linear/matmul.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

/// The windows of about this many outputs are copied at a time. With fewer, the time would go into
/// adding to the gradient.
constexpr int64_t kWindowsInABlock = 512;

}  // namespace

bool suits_conv_weight_grad(const Tensor& x, const Tensor& weight, at::IntArrayRef stride,
                            int64_t groups) {
  static const bool is_faster =
      at::get_cpu_capability() == "AVX2" && chosen_kernels().kernels() != nullptr;
  const auto is_plain = [](const Tensor& one) {
    return one.scalar_type() == at::kFloat && is_plain_cpu_tensor(one) && !has_tangent(one);
  };
  return is_faster && groups == 1 && x.dim() == 4 && is_plain(x) && is_plain(weight) &&
         x.stride(1) == 1 &&
         x.size(2) / stride[0] * (x.size(3) / stride[1]) >= kWindowsInABlock / 2;
}

Tensor conv_weight_grad(const Tensor& out_grad, const Tensor& x, const Tensor& weight,
                        at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation) {
  const int64_t height = x.size(2), channels = x.size(1), outputs = out_grad.size(3);
  const int64_t reach = dilation[0] * (weight.size(2) - 1) + 1;
  const int64_t step = std::min(out_grad.size(2), (kWindowsInABlock + outputs - 1) / outputs);
  // Some rows of the input, with their padding.
  const Tensor band = at::zeros(
      {(step - 1) * stride[0] + reach, x.size(3) + 2 * padding[1], channels}, x.options());
  const Tensor inside = band.narrow(1, padding[1], x.size(3));
  const Tensor windows = band.as_strided({step, outputs, weight.size(2), weight.size(3), channels},
                                         {stride[0] * band.stride(0), stride[1] * channels,
                                          dilation[0] * band.stride(0), dilation[1] * channels, 1});
  const Tensor columns = at::empty(windows.sizes(), x.options());
  const Tensor sum =
      at::zeros({weight.size(0), weight.size(2), weight.size(3), channels}, x.options());
  for (int64_t sample = 0; sample < x.size(0); ++sample) {
    const Tensor image = x[sample].movedim(0, 2), upstream = out_grad[sample].movedim(0, 2);
    for (int64_t row = 0; row < upstream.size(0); row += step) {
      const int64_t top = row * stride[0] - padding[0];
      const int64_t above = std::clamp<int64_t>(-top, 0, band.size(0));
      const int64_t end = std::clamp(height - top, above, band.size(0));
      inside.slice(0, 0, above).zero_();
      inside.slice(0, above, end).copy_(image.slice(0, top + above, top + end));
      inside.slice(0, end).zero_();
      const int64_t rows = std::min(step, upstream.size(0) - row);
      const Tensor block = columns.narrow(0, 0, rows).copy_(windows.narrow(0, 0, rows));
      weight_grad_matmul_out(sum.flatten(1), upstream.narrow(0, row, rows).flatten(0, 1),
                             block.view({rows * outputs, -1}), /*accumulate=*/true);
    }
  }
  const Tensor gradient = sum.movedim(3, 1);
  return gradient.strides() == weight.strides() ? gradient : at::empty_like(weight).copy_(gradient);
}

}  // namespace shardwise::detail
