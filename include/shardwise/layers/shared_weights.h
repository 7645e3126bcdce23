#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <memory>

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/group.h"

namespace shardwise {

/// For a whole model whose input differs across `group`, as in context parallelism. From now on,
/// backward sums each parameter's gradient over the ranks of `group` that hold the same shard of
/// it. So a parameter that is split over `group`, or already summed over it, stays as it is.
///
/// Call it after `parallelize`. Every rank must use every parameter, on an empty tensor if need be,
/// and none may be used on input that all those ranks share. A clone needs its own call.
void share_weights(ModuleRef model, const Group& group);

namespace detail {
void share_weights(const torch::nn::Module& module, const Group& group);
void sync_shared_weights(const torch::nn::Module& module, const Group& group);
}  // namespace detail

/// The module behind `SharedWeights`: the stock one, with a hook on each parameter.
template <typename Stock>
class SharedWeightsImpl : public Stock {
 public:
  /// Takes over `module`'s parameters, buffers and children.
  SharedWeightsImpl(const Stock& module, const Group& group) : Stock(module), group_(group) {
    detail::share_weights(*this, group_);
  }
  /// The same, from a holder.
  SharedWeightsImpl(const torch::nn::ModuleHolder<Stock>& module, const Group& group)
      : SharedWeightsImpl(*module, group) {}

  /// A deep copy that shares its weights over the same group.
  std::shared_ptr<torch::nn::Module> clone(
      const std::optional<torch::Device>& device = std::nullopt) const override {
    return std::make_shared<SharedWeightsImpl>(dynamic_cast<Stock&>(*Stock::clone(device)), group_);
  }

  /// Broadcasts the parameters and buffers from the group's first rank, in place.
  void sync() { detail::sync_shared_weights(*this, group_); }

  /// The group over which gradients are summed.
  const Group& group() const { return group_; }

 private:
  Group group_;
};

/// Wraps a module whose weights are replicated, but whose input differs across a model axis, such
/// as sequence shards or image tiles. Each weight's gradient is all-reduced over the group during
/// backward. The parameters keep their names.
///
/// Every rank must run it, on an empty tensor if need be. It suits modules that treat each token or
/// pixel independently. If a parameter is also used on replicated input, use `copy_to` instead.
///
///     sw::SharedWeights<torch::nn::LayerNorm> norm(torch::nn::LayerNorm(options), group);
template <typename Holder>
class SharedWeights
    : public torch::nn::ModuleHolder<SharedWeightsImpl<typename Holder::ContainedType>> {
 public:
  /// The module that it holds, which derives from the stock one.
  using Impl = SharedWeightsImpl<typename Holder::ContainedType>;
  /// From a stock module and a group, a `shared_ptr<Impl>`, or `nullptr` for an empty holder.
  using torch::nn::ModuleHolder<Impl>::ModuleHolder;
};

}  // namespace shardwise
