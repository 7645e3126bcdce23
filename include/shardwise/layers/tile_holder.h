#pragma once

#include <torch/nn/pimpl.h>

#include "shardwise/layers/placement.h"

namespace shardwise {

/// The holder of a layer that takes a tile and its placement.
template <typename Contained>
class TileHolder : public torch::nn::ModuleHolder<Contained> {
 public:
  /// The module that it holds.
  using Impl = Contained;
  /// From the module's arguments, a `shared_ptr` to one, or `nullptr` for an empty holder.
  using torch::nn::ModuleHolder<Contained>::ModuleHolder;
  /// Calls `forward`. Unlike the stock holder's operator, it accepts a placement written in braces.
  at::Tensor operator()(const at::Tensor& x, const Placement& placement) {
    return this->impl_->forward(x, placement);
  }
  /// For a layer that can tell that its input is whole.
  template <typename Layer = Contained>
  at::Tensor operator()(const at::Tensor& x) {
    return static_cast<Layer&>(*this->impl_).forward(x);
  }
};

}  // namespace shardwise
