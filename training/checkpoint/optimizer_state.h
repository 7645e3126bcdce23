#pragma once

#include <torch/optim/optimizer.h>

#include "training/checkpoint/loader.h"
#include "training/checkpoint/writer.h"

// Saves and loads an optimizer's state, as whole tensors named after the model's parameters. Every
// failure is a `CheckpointError`.
namespace shardwise::detail {

/// Adds the optimizer's tensors and description to `contents`, which has the model's weights.
/// All ranks call it.
void add_optimizer(const torch::optim::Optimizer& optimizer, const ProcessGroupManager& groups,
                   SaveContents& contents);

class OptimizerLoader {
 public:
  /// Checks the saved state against the optimizer. It changes nothing, and does not communicate.
  OptimizerLoader(const SafetensorsReader& state, const Manifest& manifest,
                  torch::optim::Optimizer& optimizer, const std::vector<ModelTensor>& weights);

  void load();

 private:
  torch::optim::Optimizer& optimizer_;
  std::vector<std::unique_ptr<torch::optim::OptimizerOptions>> options_;
  std::map<void*, std::unique_ptr<torch::optim::OptimizerParamState>> states_;
  std::vector<std::pair<int64_t*, at::Tensor>> steps_;
  std::optional<Loader> loader_;
};

}  // namespace shardwise::detail
