#pragma once

#include <shardwise/shardwise.h>

struct TransformerShape {
  int64_t width = 128;
  int64_t heads = 4;
  int64_t blocks = 2;
  int64_t context = 64;
};

/// Attention and an MLP, each a column layer followed by a row layer: one sum for each pair.
struct BlockImpl : torch::nn::Module {
  BlockImpl(const TransformerShape& shape, const shardwise::Group& tensor);
  torch::Tensor forward(torch::Tensor x);

  int64_t head_width;
  torch::nn::LayerNorm attention_norm;
  shardwise::ColumnParallelLinear qkv;
  shardwise::RowParallelLinear attention_out;
  torch::nn::LayerNorm mlp_norm;
  shardwise::ColumnParallelLinear up;
  shardwise::RowParallelLinear down;
};
TORCH_MODULE(Block);

/// A language model over bytes. With a group of one it is the plain one-process model.
struct TransformerImpl : torch::nn::Module {
  TransformerImpl(const TransformerShape& shape, const shardwise::Group& tensor);
  /// `[batch, length]` bytes to `[batch, length, 256]` logits of the next ones.
  torch::Tensor forward(const torch::Tensor& bytes);

  torch::nn::Embedding tokens;
  torch::nn::Embedding positions;
  torch::nn::Sequential blocks;
  torch::nn::LayerNorm norm;
  shardwise::ColumnParallelLinear head;
};
TORCH_MODULE(Transformer);
