#pragma once

#include "shardwise/layers/experts.h"
#include "shardwise/layers/inference.h"
#include "shardwise/models/config.h"

namespace shardwise::models {

/// A mixture of experts, in place of a block's MLP.
struct MixtureImpl : torch::nn::Module {
  /// `owners` share out the experts. `replicas` are the ranks that are given the same tokens, and
  /// divide them here; `Group{}` for none.
  MixtureImpl(const Config& config, const Group& owners, const Group& replicas);

  /// The output for `[batch, tokens, width]`, and this rank's `[2, experts]` usage: how many of the
  /// `counted` tokens chose each expert, and the sum of their probabilities of it. `counted` is a
  /// `[batch, tokens]` mask. If it is undefined, so is the usage.
  std::pair<at::Tensor, at::Tensor> forward(const at::Tensor& x, const at::Tensor& counted);
  /// For inference, on rows that all owners have. It writes the whole output into `out`.
  void decode(const at::Tensor& out, const at::Tensor& x) const;

  Experts experts;
  bool gated;
  inference::Activation activation;
  Group replicas;
  Linear router;
  ExpertLinear up;  ///< If it is gated, each expert's gate comes first.
  ExpertLinear down;
};
/// The holder of a `MixtureImpl`.
TORCH_MODULE(Mixture);

}  // namespace shardwise::models
