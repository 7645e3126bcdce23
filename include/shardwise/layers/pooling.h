#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/options/pooling.h>

#include "shardwise/layers/tile_holder.h"

namespace shardwise {

/// Max pooling over `D` dimensions of a floating-point input that is split into tiles.
///
///     sw::MaxPool2d pool(torch::nn::MaxPool2dOptions(3).stride(2).padding(1));
///     auto y = pool(tile, placement);
///     placement = pool->output_placement(placement);
template <size_t D>
class MaxPoolImpl : public torch::nn::Cloneable<MaxPoolImpl<D>> {
 public:
  /// Takes the stock options. It needs no group, since it has no parameters.
  explicit MaxPoolImpl(const torch::nn::MaxPoolOptions<D>& options);
  /// With windows that do not overlap.
  explicit MaxPoolImpl(torch::ExpandingArray<D> kernel_size)
      : MaxPoolImpl(torch::nn::MaxPoolOptions<D>(kernel_size)) {}

  /// Does nothing: the layer has no parameters or buffers.
  void reset() override {}
  /// Prints the options.
  void pretty_print(std::ostream& stream) const override;

  /// This rank's tile of the output. `placement` says which tile of `[N, C, ...]` the input is. All
  /// ranks call it, even with an empty tile. The placement has no default, since without a group
  /// the layer could not notice that it was forgotten.
  at::Tensor forward(const at::Tensor& x, const Placement& placement);
  /// Which tile of the output each rank gets, by the same rule as for a convolution.
  Placement output_placement(const Placement& placement) const;

  /// What the layer was made with.
  torch::nn::MaxPoolOptions<D> options;
};

extern template class MaxPoolImpl<1>;
extern template class MaxPoolImpl<2>;
extern template class MaxPoolImpl<3>;

/// For tiles of `[N, C, length]`.
using MaxPool1d = TileHolder<MaxPoolImpl<1>>;
/// For tiles of `[N, C, height, width]`.
using MaxPool2d = TileHolder<MaxPoolImpl<2>>;
/// For tiles of `[N, C, depth, height, width]`.
using MaxPool3d = TileHolder<MaxPoolImpl<3>>;

/// Tiles of `[N, C, ...]` to `[N, C]`: each channel's mean over the whole sample. All ranks that
/// hold tiles of a sample get the same result, so the layers after it need no sum of gradients.
at::Tensor global_average_pool(const at::Tensor& x, const Placement& placement);

}  // namespace shardwise
