#pragma once

#include <torch/nn/modules/common.h>
#include <torch/nn/modules/conv.h>

#include "shardwise/layers/label.h"
#include "shardwise/layers/tile_holder.h"

namespace shardwise {

namespace detail {
struct Stencil;
}

/// A convolution over `D` dimensions of an input that is split into tiles. It has the options,
/// parameters and initial values of the stock layer, and every rank holds the whole weight.
///
///     sw::Conv2d conv(torch::nn::Conv2dOptions(3, 64, 3).padding(1), groups.group("tiles"));
///     auto y = conv(tile, placement);
///     placement = conv->output_placement(placement);
template <size_t D>
class ConvImpl : public torch::nn::ConvNdImpl<D, ConvImpl<D>>, public detail::Labelled {
 public:
  /// `group` has the ranks that hold the tiles of a sample. Backward sums the gradients of the
  /// weight and the bias over it, as in `SharedWeights`.
  ConvImpl(const torch::nn::ConvOptions<D>& options, const Group& group);

  /// Registers and initializes a new weight and bias.
  void reset() override;
  /// Prints the options and the group.
  void pretty_print(std::ostream& stream) const override;

  /// This rank's tile of the output. `placement` says which tile of `[N, C, ...]` the input is, and
  /// may split any dimensions but the channels. All ranks call it, even with an empty tile.
  at::Tensor forward(const at::Tensor& x, const Placement& placement = {});
  /// Which tile of the output each rank gets. Along each dimension, output o belongs to the owner
  /// of input o x stride. It does not communicate.
  Placement output_placement(const Placement& placement) const;

  /// The group over which the gradients are summed.
  const Group& group() const { return group_; }

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(Placement())})

 private:
  void share_parameters();
  detail::Stencil stencil() const;

  Group group_;
};

extern template class ConvImpl<1>;
extern template class ConvImpl<2>;
extern template class ConvImpl<3>;

/// For tiles of `[N, C, length]`.
using Conv1d = TileHolder<ConvImpl<1>>;
/// For tiles of `[N, C, height, width]`.
using Conv2d = TileHolder<ConvImpl<2>>;
/// For tiles of `[N, C, depth, height, width]`.
using Conv3d = TileHolder<ConvImpl<3>>;

}  // namespace shardwise
