#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/pimpl.h>

#include "shardwise/layers/placement.h"

namespace shardwise {

/// Dropout whose mask is the same on every layout. Each call draws one seed from the default CPU
/// generator. Whether an element is dropped depends only on that seed and on the element's index in
/// the unsharded tensor. All ranks must therefore have the same RNG state, as they do after calling
/// `torch::manual_seed` with the same seed.
///
///     sw::Dropout drop(0.1);
///     drop(x, {{0, batch_partition, groups.data()}, {1, sequence_partition, groups.tensor()}});
class DropoutImpl : public torch::nn::Cloneable<DropoutImpl> {
 public:
  /// Drops each element with probability `p`, from 0 to 1, and scales the rest by 1 / (1 - p).
  explicit DropoutImpl(double p = 0.5);

  /// Does nothing: the layer has no parameters or buffers.
  void reset() override {}
  /// Prints `shardwise::Dropout(p=0.1)`.
  void pretty_print(std::ostream& stream) const override;
  /// `placement` says which shard of the whole tensor `x` is. It does not communicate.
  at::Tensor forward(const at::Tensor& x, const Placement& placement = {});

  /// The probability that an element is dropped.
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
  /// Calls `forward`. Unlike the stock holder's operator, it accepts a placement written in braces.
  at::Tensor operator()(const at::Tensor& x, const Placement& placement = {}) {
    return impl_->forward(x, placement);
  }
};

}  // namespace shardwise
