#pragma once

#include "shardwise/layers/dropout.h"
#include "shardwise/layers/inference.h"
#include "shardwise/layers/shared_weights.h"
#include "shardwise/models/mixture.h"

// The modules inside a `CausalLM`. They are built from dense layers, which it then splits.
namespace shardwise::models {

/// LayerNorm or RMSNorm over the last dimension, which is `width` wide.
struct NormImpl : torch::nn::Module {
  NormImpl(const Config& config, int64_t width);
  at::Tensor forward(const at::Tensor& x) const;

  inference::NormOptions options;
  at::Tensor weight;
  at::Tensor bias;  ///< Undefined for RMSNorm.
};
/// The holder of a `NormImpl`.
TORCH_MODULE(Norm);

/// The cosines and sines of rotary positions, as `[tokens, half of the rotated width]`. They are
/// undefined for a model that learns its positions.
struct Rotation {
  at::Tensor cos;
  at::Tensor sin;
};

/// What all blocks share in one forward pass.
struct Pass {
  Rotation rotation;
  Rotation window_rotation;  ///< For the blocks with a window.
  Placement placement;       ///< Of the activations between blocks.
  /// Which tokens this rank has, if several ranks split the context.
  std::optional<Split> context = {};
  /// Which of the tokens between blocks count for the load-balancing loss; undefined without one.
  at::Tensor counted = {};
};

/// The attention heads that a rank computes.
struct LocalHeads {
  LocalHeads(const Config& config, const Group& tensor);

  /// If set, the key/value heads do not divide among the ranks. Each rank then projects an even
  /// share of their features, as this says, and gathers the others.
  OptionalPartition key_features;
  int64_t queries_per_key;
  int64_t first_query;
  int64_t queries;
  int64_t first_key;  ///< This and `keys` are the key/value heads that those queries need.
  int64_t keys;
  int64_t projected;  ///< How many features of the keys, and of the values, this rank projects.
};

/// Causal self-attention, with grouped queries and a sliding window where the config has them.
struct AttentionImpl : torch::nn::Module {
  AttentionImpl(const Config& config, int64_t depth, const Group& tensor);
  at::Tensor forward(const at::Tensor& x, const Pass& pass);

  LocalHeads heads;
  int64_t head_width;
  int64_t window;  ///< 0 for none.
  double scale;
  Linear qkv;
  Linear out;
  SharedWeights<Norm> query_norm{nullptr};  ///< Empty, as is `key_norm`, without `head_norms`.
  SharedWeights<Norm> key_norm{nullptr};
};
/// The holder of an `AttentionImpl`.
TORCH_MODULE(Attention);

/// The two-layer network of a block.
struct MlpImpl : torch::nn::Module {
  explicit MlpImpl(const Config& config);
  at::Tensor forward(const at::Tensor& x);

  bool gated;
  inference::Activation activation;
  Linear up;  ///< If it is gated, the gate's rows come first.
  Linear down;
};
/// The holder of an `MlpImpl`.
TORCH_MODULE(Mlp);

/// Attention and then an MLP or a mixture of experts, each with its norms and a residual
/// connection.
struct BlockImpl : torch::nn::Module {
  /// `sequence` is the group that splits the tokens between layers; `Group{}` for none. `owners`
  /// share out the experts; unset, they are `tensor`.
  BlockImpl(const Config& config, int64_t depth, const Group& tensor, const Group& sequence,
            double dropout, const std::optional<Group>& owners = {});
  at::Tensor forward(const at::Tensor& x, const Pass& pass) {
    return forward_with_usage(x, pass).first;
  }
  /// The output, and the mixture's usage of its experts if there is one.
  std::pair<at::Tensor, at::Tensor> forward_with_usage(const at::Tensor& x, const Pass& pass);

  SharedWeights<Norm> attention_norm;
  Attention attention;
  SharedWeights<Norm> mlp_norm;
  Mlp mlp{nullptr};  ///< One of this and `mixture` is empty.
  Mixture mixture{nullptr};
  Dropout drop{nullptr};
  SharedWeights<Norm> attention_output_norm{nullptr};  ///< Both are empty without `output_norms`.
  SharedWeights<Norm> mlp_output_norm{nullptr};
};
/// The holder of a `BlockImpl`.
TORCH_MODULE(Block);

}  // namespace shardwise::models
