#include "shardwise/layers/pooling.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>

#include <cmath>

#include "layers/tiles/stencil.h"
#include "parallel/groups/call_signature.h"
#include "parallel/sharding/split.h"
#include "shardwise/parallel/losses.h"
#include "util/require.h"

namespace shardwise {
namespace detail {
namespace {

using at::Tensor;

/// ATen has the backward only for two and three dimensions, so one is pooled as two.
class MaxPoolKernel final : public StencilKernel {
 public:
  explicit MaxPoolKernel(const std::vector<SlidingWindow>& windows)
      : is_1d_(windows.size() == 1), ceil_mode_(windows[0].ceil_mode) {
    if (is_1d_) kernel_ = stride_ = dilation_ = {1};
    for (const SlidingWindow& window : windows) {
      kernel_.push_back(window.kernel);
      stride_.push_back(window.stride);
      dilation_.push_back(window.dilation);
    }
  }

  std::tuple<Tensor, Tensor> forward(const Operands& x, at::IntArrayRef padding) const override {
    const auto pool =
        kernel_.size() == 2 ? at::max_pool2d_with_indices : at::max_pool3d_with_indices;
    const auto [out, indices] =
        pool(lifted(x[0]), kernel_, stride_, lifted(padding), dilation_, ceil_mode_);
    return {is_1d_ ? out.squeeze(2) : out, indices};
  }

  Operands backward(const Tensor& out_grad, const Operands& x, const Tensor& indices,
                    at::IntArrayRef padding, std::array<bool, 3>) const override {
    const auto spread = kernel_.size() == 2 ? at::max_pool2d_with_indices_backward
                                            : at::max_pool3d_with_indices_backward;
    const Tensor gradient = spread(lifted(out_grad), lifted(x[0].detach()), kernel_, stride_,
                                   lifted(padding), dilation_, ceil_mode_, indices);
    return {is_1d_ ? gradient.squeeze(2) : gradient};
  }

 private:
  Tensor lifted(const Tensor& x) const { return is_1d_ ? x.unsqueeze(2) : x; }
  at::DimVector lifted(at::IntArrayRef padding) const {
    return is_1d_ ? at::DimVector{0, padding[0]} : at::DimVector(padding);
  }

  bool is_1d_;
  bool ceil_mode_;
  at::DimVector kernel_, stride_, dilation_;
};

template <size_t D>
Stencil pooling_stencil(const torch::nn::MaxPoolOptions<D>& options) {
  Stencil stencil{{}, Border::Constant, -INFINITY};
  for (size_t i = 0; i < D; ++i) {
    stencil.windows.push_back({options.kernel_size()->at(i), options.stride()->at(i),
                               options.dilation()->at(i), options.padding()->at(i),
                               options.padding()->at(i), options.ceil_mode()});
  }
  return stencil;
}

}  // namespace
}  // namespace detail

template <size_t D>
MaxPoolImpl<D>::MaxPoolImpl(const torch::nn::MaxPoolOptions<D>& options) : options(options) {
  const std::string layer = detail::concat("MaxPool", D, "d");
  const auto windows = detail::pooling_stencil(options).windows;
  detail::check_windows(windows, layer);
  if (std::ranges::any_of(windows, [](const auto& one) { return one.before > one.kernel / 2; })) {
    throw ConfigError(layer + ": give a padding of at most half the kernel size");
  }
}

template <size_t D>
void MaxPoolImpl<D>::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "shardwise::MaxPool" << D << "d(kernel_size=" << options.kernel_size()
         << ", stride=" << options.stride() << ", padding=" << options.padding()
         << ", dilation=" << options.dilation() << ", ceil_mode=" << options.ceil_mode() << ")";
}

template <size_t D>
at::Tensor MaxPoolImpl<D>::forward(const at::Tensor& x, const Placement& placement) {
  const detail::CallScope caller(detail::concat("MaxPool", D, "d"));
  const detail::Stencil stencil = detail::pooling_stencil(options);
  return stencil.apply({x}, placement, std::make_shared<detail::MaxPoolKernel>(stencil.windows),
                       [&](const Placement&) {
                         detail::require(x.is_floating_point(), "the input is ", x.dtype(),
                                         "; give a floating-point tensor");
                       });
}

template <size_t D>
Placement MaxPoolImpl<D>::output_placement(const Placement& placement) const {
  return detail::pooling_stencil(options).output_placement(placement,
                                                           detail::concat("MaxPool", D, "d"));
}

template class MaxPoolImpl<1>;
template class MaxPoolImpl<2>;
template class MaxPoolImpl<3>;

at::Tensor global_average_pool(const at::Tensor& x, const Placement& placement) {
  const detail::CallScope caller("global_average_pool");
  Placement tiles;
  int64_t count = 1;
  try {
    tiles = detail::checked_tiles(x, placement);
    detail::require(x.is_floating_point(), "the input is ", x.dtype(),
                    "; give a floating-point tensor");
    const std::vector<int64_t> whole = detail::whole_shape(x.sizes(), tiles);
    for (int64_t dim = 2; dim < x.dim(); ++dim) count *= whole[dim];
    detail::require(count > 0, "the whole input, ", at::IntArrayRef(whole), ", has no positions");
  } catch (const detail::InvalidArgument& invalid) {
    detail::fail_on_tiles(placement, x.defined() ? x.dim() : 0, invalid.what());
  }
  at::Tensor sum = x.flatten(2).sum(2, false, at::toOpMathType(x.scalar_type()));
  for (const Split& split : tiles) {
    // Unlike `reduce_from`, this also has the right gradient if `data` splits the tiles.
    if (split.dim >= 2 && split.group.size() > 1) sum = mean(sum, StepCount{1}, split.group);
  }
  return (sum / count).to(x.scalar_type());
}

}  // namespace shardwise
