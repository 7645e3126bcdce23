#pragma once

#include "layers/model/module_walk.h"
#include "shardwise/layers/linear.h"

namespace shardwise::detail {

/// A Linear or an Embedding of ours, under one of its paths.
struct WeightLayer {
  std::string prefix;  // of its tensors' names
  ShardedWeight* sharded;
  at::Tensor weight;
  at::Tensor scales;
  LinearBase* linear;  // null for an Embedding
};

/// All of them in `model`, which may be one itself.
inline std::vector<WeightLayer> weight_layers(const torch::nn::Module& model) {
  std::vector<WeightLayer> layers;
  for_each_module(model, [&](const std::string& prefix, const torch::nn::Module& given) {
    auto* module = const_cast<torch::nn::Module*>(&given);  // whole-model calls work in place
    if (auto* linear = dynamic_cast<LinearBase*>(module)) {
      layers.push_back(
          {prefix, &linear->sharded_weight(), linear->weight, linear->weight_scale, linear});
    } else if (auto* table = dynamic_cast<EmbeddingImpl*>(module)) {
      layers.push_back(
          {prefix, &table->sharded_weight(), table->weight, table->weight_scale, nullptr});
    }
  });
  return layers;
}

}  // namespace shardwise::detail
