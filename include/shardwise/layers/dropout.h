#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/modules/common.h>
#include <torch/nn/pimpl.h>

#include <atomic>
#include <memory>

#include "shardwise/layers/placement.h"

namespace shardwise {

/// While it lives, every `sw::Dropout` that this thread calls adds these splits to those of its
/// call. Scopes nest, and `recompute` carries them into backward.
///
///     sw::DropoutScope scope({{0, batch_partition, groups.data()}});
class DropoutScope {
 public:
  /// `placement` says which shard of the whole tensor each Dropout's input is.
  explicit DropoutScope(const Placement& placement);
  DropoutScope(const DropoutScope&) = delete;
  DropoutScope& operator=(const DropoutScope&) = delete;
  /// Takes its splits away again.
  ~DropoutScope();

 private:
  Placement outer_;
};

namespace detail {

/// Which copy of the model a Dropout belongs to. The Dropouts of one model share this record.
struct ModelCopy {
  int index = 0;
  std::atomic<bool> has_warned = false;
};

}  // namespace detail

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

  /// For the library's own use. It is null unless the model has several copies.
  std::shared_ptr<detail::ModelCopy>& model_copy() { return model_copy_; }

 protected:
  FORWARD_HAS_DEFAULT_ARGS({1, torch::nn::AnyValue(Placement())})

 private:
  /// The seed of this call's mask.
  uint64_t next_seed(const Placement& placement);

  double p_;
  std::shared_ptr<detail::ModelCopy> model_copy_;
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
