#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/pimpl.h>

#include "shardwise/layers/placement.h"

namespace shardwise {

/// Dropout whose mask is the same on every layout. Each call draws one key from the default CPU
/// generator, and each element's fate follows from the key and its place in the whole tensor. So
/// all ranks must have that generator in the same state, as one `torch::manual_seed` leaves it.
///
///     sw::Dropout drop(0.1);
///     drop(x, {{0, batch_partition, groups.data()}, {1, sequence_partition, groups.tensor()}});
class DropoutImpl : public torch::nn::Cloneable<DropoutImpl> {
 public:
  /// Drops with the chance `p`, and scales the rest by 1 / (1 - p). `p` is 0 to 1.
  explicit DropoutImpl(double p = 0.5);

  /// Does nothing: the layer has no parameters or buffers.
  void reset() override {}
  /// Prints `shardwise::Dropout(p=0.1)`.
  void pretty_print(std::ostream& stream) const override;
  /// `placement` says which part of the whole tensor `x` is. It does not communicate.
  at::Tensor forward(const at::Tensor& x, const Placement& placement = {});

  /// The chance that an element is dropped.
  double p() const { return p_; }

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(Placement())})

 private:
  double p_;
};

/// The holder of a `DropoutImpl`.
class Dropout : public torch::nn::ModuleHolder<DropoutImpl> {
 public:
  /// The module that it holds.
  using Impl = DropoutImpl;
  /// From `DropoutImpl`'s arguments, a `shared_ptr` to one, or `nullptr` for an empty holder.
  using ModuleHolder::ModuleHolder;
  /// Unlike the stock holder's, it takes a placement written in braces.
  at::Tensor operator()(const at::Tensor& x, const Placement& placement = {}) {
    return impl_->forward(x, placement);
  }
};

}  // namespace shardwise
