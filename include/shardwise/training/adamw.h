#pragma once

#include <torch/optim/adamw.h>

#include <memory>
#include <optional>

#include "shardwise/layers/module_ref.h"
#include "shardwise/layers/placement.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

namespace detail {
class StateShards;
}

/// `AdamW`'s state for one parameter: the stock state and, for a 16-bit parameter, master weights.
struct AdamWParamState : torch::optim::AdamWParamState {
  /// The master weights: the parameter in float32. Undefined for a float32 or float64 parameter.
  TORCH_ARG(at::Tensor, master);

 public:
  /// A copy that shares its tensors with this one, as the stock state's does.
  std::unique_ptr<OptimizerParamState> clone() const override;
  /// Reads the stock state, and the master weights if the archive has them.
  void serialize(torch::serialize::InputArchive& archive) override;
  /// Writes the stock state, and the master weights if there are any.
  void serialize(torch::serialize::OutputArchive& archive) const override;
};

/// `torch::optim::AdamW` on ATen's fused kernel, with the same options, groups and schedulers.
///
/// A 16-bit parameter is updated through float32 master weights, with float32 moments. If you
/// overwrite the parameter, as a load or a sync does, the next step resets its master weights to
/// the new values. A sparse gradient is treated as its dense form.
///
///     sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(1e-3));
class AdamW : public torch::optim::AdamW {
 public:
  /// From parameters or parameter groups, and `torch::optim::AdamWOptions`.
  using torch::optim::AdamW::AdamW;

  /// ZeRO's stage 1: each data rank keeps the state of only its own slice of each parameter. `step`
  /// then updates that slice and all-gathers it, so all ranks must call it. Small parameters, and
  /// those that `fully_shard` has split, are left as they are. With `zero: 0` this does nothing.
  void shard_state(ModuleRef model, const ProcessGroupManager& groups);
  /// How `shard_state` has divided the state of this rank's `parameter`, if it has.
  std::optional<Split> state_split(const at::Tensor& parameter) const;

  /// Updates each parameter that has a gradient, a tied one only once. Returns `closure`'s loss.
  at::Tensor step(LossClosure closure = nullptr) override;
  /// `torch::save` writes this rank's state, with the master weights. `sw::save` suits any layout.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// `torch::load` reads what `save` wrote on this rank, under the same layout.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  std::shared_ptr<const detail::StateShards> shards_;  // null if the state is whole
};

}  // namespace shardwise
