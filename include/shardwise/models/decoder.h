#pragma once

#include <torch/nn/modules/container/modulelist.h>

#include "shardwise/models/decoder_block.h"
#include "shardwise/models/kv_cache.h"
#include "shardwise/parallel/losses.h"
#include "shardwise/parallel/process_group_manager.h"
#include "shardwise/training/pipeline.h"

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
  /// Context parallelism: the axis or named group whose ranks split each sequence's tokens in
  /// `forward`, `loss` and `forward_backward`. Empty for none.
  std::string context_group = {};
  /// The ranks that share out the experts: `tensor`, the context group, or a named group of both.
  std::string expert_group = "tensor";
  /// It takes the place of the config's `Experts::balancing_weight`.
  std::optional<double> balancing_weight = {};
};

/// The rows of one micro-batch, on all data ranks together, as `CausalLM::loss` takes them.
struct TokenBatch {
  at::Tensor ids;
  at::Tensor targets;
};

/// How many blocks each pipeline stage gets. The first stage also has the embeddings, and the last
/// the head, whose work counts in the balance.
std::vector<int64_t> blocks_by_stage(const Config& config, const ProcessGroupManager& groups);

/// A decoder that predicts the next token, split over `groups.tensor()`, `groups.pipeline()` and
/// the context group. All ranks of those groups make each call, with the same arguments. On several
/// stages, only `forward_backward` gives gradients.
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
  /// Adds the gradients of the mean loss over all the micro-batches' targets, and returns that
  /// mean. It works on any layout. All ranks pass the same batches, and then call `sync_gradients`.
  at::Tensor forward_backward(const std::vector<TokenBatch>& micro_batches);

  /// An empty cache for `batch` sequences of up to `capacity` tokens, on the model's device.
  KvCache make_cache(int64_t batch, int64_t capacity) const;
  /// Appends `new_tokens[i]`, which may be any number or none, to sequence i of the cache. Returns
  /// `[batch, this rank's part of the vocabulary]`: the logits after each sequence's last token, or
  /// zeros if it got none. They have no gradient, and are float32 unless the model is float64.
  /// From `zero: 2` on, call it while a `GatheredWeights` of the model lives.
  at::Tensor decode(const std::vector<std::vector<int64_t>>& new_tokens, KvCache& cache) const;
  /// The same, but the other stages get an undefined tensor, which saves sending them the logits.
  at::Tensor decode_on_last_stage(const std::vector<std::vector<int64_t>>& new_tokens,
                                  KvCache& cache) const;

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
  Group pipeline;
  int64_t first_block = 0;  ///< This stage runs the blocks from this one up to `end_block`.
  int64_t end_block;
  Group context;  ///< A group of one without context parallelism.

 private:
  /// What one block hands to the next.
  struct Hidden {
    at::Tensor x;
    at::Tensor usage = {};  // of the experts, summed over the blocks so far
  };

  /// Without the rotations. `targets` is undefined if there will be no loss.
  Pass start_pass(const at::Tensor& ids, const at::Tensor& targets) const;
  /// The first block's input. It fills in the rotations of `pass`.
  at::Tensor embed(const at::Tensor& ids, Pass& pass);
  Hidden run_block(int64_t depth, const Hidden& in, const Pass& pass);
  /// The last block's output. `batch` says which of a larger batch's rows these are, for dropout.
  Hidden run_blocks(const at::Tensor& ids, const at::Tensor& targets, const Placement& batch);
  /// These two start from the last block's output, and cover the whole context.
  at::Tensor logits(const Hidden& last, int64_t length);
  at::Tensor loss_sum(const Hidden& last, const at::Tensor& targets);
  /// The factor of the load-balancing loss, which is 0 in evaluation.
  double balancing_weight() const;
  /// This context rank's part of the whole batch's load-balancing loss.
  at::Tensor balancing_loss(const at::Tensor& usage) const;
  /// The sum of the losses of this copy's rows, and the number of their targets.
  std::pair<at::Tensor, at::Tensor> local_loss(const at::Tensor& ids, const at::Tensor& targets);
  at::Tensor capped(const at::Tensor& logits) const;

  void divide_into_stages();
  /// A layer for each block. The last gives the sum of the losses or, without targets, the logits.
  Pipeline as_pipeline();
  /// The last layer's outputs, added up and on all stages. Backward through them is an error.
  at::Tensor evaluate_on_stages(const std::vector<MicroBatch>& batches);
  at::Tensor loss_sum_on_stages(const at::Tensor& ids, const at::Tensor& targets);

  ProcessGroupManager groups_;
};
/// The holder of a `CausalLMImpl`.
TORCH_MODULE(CausalLM);

}  // namespace shardwise::models
