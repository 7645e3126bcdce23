#pragma once

#include <torch/optim/adamw.h>

#include <memory>

namespace shardwise {

/// `AdamW`'s state for one parameter: the stock state and, for a 16-bit parameter, a master copy.
struct AdamWParamState : torch::optim::AdamWParamState {
  /// The parameter in float32. Undefined for wider parameters.
  TORCH_ARG(at::Tensor, master);

 public:
  /// A copy that shares its tensors with this one, as the stock state's does.
  std::unique_ptr<OptimizerParamState> clone() const override;
  /// Reads the stock state, and the master copy if the archive has one.
  void serialize(torch::serialize::InputArchive& archive) override;
  /// Writes the stock state, and the master copy if there is one.
  void serialize(torch::serialize::OutputArchive& archive) const override;
};

/// `torch::optim::AdamW` on ATen's fused kernel, with the same options, groups and schedulers.
///
/// A 16-bit parameter is stepped through a float32 master copy, with float32 moments. Where the
/// parameter was changed from outside, by a load or a sync, the copy follows at the next step.
/// A sparse gradient is stepped as its dense form.
///
///     sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(1e-3));
class AdamW : public torch::optim::AdamW {
 public:
  /// From parameters or parameter groups, and `torch::optim::AdamWOptions`.
  using torch::optim::AdamW::AdamW;

  /// Steps each parameter that has a gradient, a tied one once. Returns `closure`'s loss, if given.
  at::Tensor step(LossClosure closure = nullptr) override;
  /// `torch::save` writes this rank's state, with the master copies. `sw::save` suits any layout.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// `torch::load` reads what `save` wrote on this rank, under the same layout.
  void load(torch::serialize::InputArchive& archive) override;
};

}  // namespace shardwise
