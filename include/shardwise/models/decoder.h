#pragma once

#include <torch/nn/modules/container/modulelist.h>

#include "shardwise/models/decoder_block.h"
#include "shardwise/models/kv_cache.h"
#include "shardwise/parallel/losses.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise::models {

/// How a model is stored and trained.
struct ModelOptions {
  /// float32, bfloat16, float16 or float64.
  at::ScalarType dtype = at::kFloat;
  /// Stores the matrices as frozen int8. The norms, biases and learned positions keep `dtype`.
  bool int8 = false;
  /// In `forward` and `loss`, the tensor ranks also split the tokens between layers.
  bool sequence_parallel = false;
  /// Activation checkpointing of each block.
  bool recompute = false;
  /// In training mode, on the embeddings and on the output of each attention layer and MLP.
  double dropout = 0;
};

/// A decoder that predicts the next token, split over `groups.tensor()`. All ranks of that group
/// make each call, with the same arguments.
///
///     auto model = sw::models::from_pretrained("SmolLM2-135M", groups);
///     model->loss(ids, targets).backward();
struct CausalLMImpl : torch::nn::Module {
  /// A model with the layers' default initial values, on the CPU. Those are the same on every
  /// layout, under the same seed. From `zero: 2` on, it has been through `fully_shard`.
  CausalLMImpl(const Config& config, const ProcessGroupManager& groups,
               const ModelOptions& options = {});

  /// `[batch, length]` ids to `[batch, length, this rank's part of the vocabulary]` logits.
  at::Tensor forward(const at::Tensor& ids);

  /// The mean cross entropy. `targets[i][j]` is the token that should follow `ids[i][j]`, or -100
  /// to leave that position out. All ranks pass the whole batch, and each copy of the model works
  /// on its share of the rows.
  at::Tensor loss(const at::Tensor& ids, const at::Tensor& targets);
  /// For gradient accumulation: this batch's share of the mean over a step of `step.count` targets.
  at::Tensor loss(const at::Tensor& ids, const at::Tensor& targets, StepCount step);
  /// The mean for predicting each of `ids`, except a row's first, from those before it.
  at::Tensor loss(const at::Tensor& ids) { return loss(ids.slice(1, 0, -1), ids.slice(1, 1)); }

  /// An empty cache for `batch` sequences of up to `capacity` tokens, on the model's device.
  KvCache make_cache(int64_t batch, int64_t capacity) const;
  /// Appends `new_tokens[i]`, which may be any number or none, to sequence i of the cache. Returns
  /// `[batch, this rank's part of the vocabulary]`: the logits after each sequence's last token, or
  /// zeros if it got none. They have no gradient, and are float32 unless the model is float64.
  /// From `zero: 2` on, call it while a `GatheredWeights` of the model lives.
  at::Tensor decode(const std::vector<std::vector<int64_t>>& new_tokens, KvCache& cache) const;

  Config config;
  ModelOptions options;
  Group tensor;
  Group data;
  Group sequence;  ///< `tensor` under sequence parallelism, and otherwise a group of one.
  Embedding tokens{nullptr};
  SharedWeights<Embedding> positions{nullptr};  ///< Empty with rotary positions.
  Dropout drop{nullptr};
  torch::nn::ModuleList blocks;  ///< Of `Block`.
  SharedWeights<Norm> norm{nullptr};
  Linear head{nullptr};

 private:
  /// The head's input. `batch` says which of a larger batch's rows these are, for dropout.
  at::Tensor features(const at::Tensor& ids, const Placement& batch);
  /// The sum of the losses of this copy's rows, and the number of their targets.
  std::pair<at::Tensor, at::Tensor> local_loss(const at::Tensor& ids, const at::Tensor& targets);
  at::Tensor capped(const at::Tensor& logits) const;
};
/// The holder of a `CausalLMImpl`.
TORCH_MODULE(CausalLM);

}  // namespace shardwise::models
