#include "transformer.h"

namespace sw = shardwise;
namespace nn = torch::nn;

BlockImpl::BlockImpl(const TransformerShape& shape, const sw::Group& tensor)
    : head_width(shape.width / shape.heads),
      attention_norm(register_module("attention_norm", nn::LayerNorm(std::vector{shape.width}))),
      qkv(register_module("qkv", sw::ColumnParallelLinear(
                                     sw::ColumnParallelLinearOptions(shape.width, 3 * shape.width)
                                         .segments({1, 1, 1})
                                         .pieces(shape.heads),
                                     tensor))),
      attention_out(register_module(
          "attention_out",
          sw::RowParallelLinear(
              sw::RowParallelLinearOptions(shape.width, shape.width).pieces(shape.heads), tensor))),
      mlp_norm(register_module("mlp_norm", nn::LayerNorm(std::vector{shape.width}))),
      up(register_module("up", sw::ColumnParallelLinear(shape.width, 4 * shape.width, tensor))),
      down(register_module("down", sw::RowParallelLinear(4 * shape.width, shape.width, tensor))) {}

torch::Tensor BlockImpl::forward(torch::Tensor x) {
  // [batch, length, 3 * local heads * head width] to three of [batch, local heads, length, width]
  const auto parts = qkv(attention_norm(x))
                         .view({x.size(0), x.size(1), 3, qkv->local_pieces(), head_width})
                         .permute({2, 0, 3, 1, 4})
                         .unbind();
  // A rank without heads or samples has nothing to attend to, but its backward must reach qkv.
  const auto mixed = parts[2].numel() == 0
                         ? parts[2]
                         : torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                               /*is_causal=*/true);
  x = x + attention_out(mixed.transpose(1, 2).flatten(2));
  return x + down(torch::gelu(up(mlp_norm(x))));
}

TransformerImpl::TransformerImpl(const TransformerShape& shape, const sw::Group& tensor)
    : tokens(register_module("tokens", nn::Embedding(256, shape.width))),
      positions(register_module("positions", nn::Embedding(shape.context, shape.width))),
      blocks(register_module("blocks", nn::Sequential())),
      norm(register_module("norm", nn::LayerNorm(std::vector{shape.width}))),
      head(register_module(
          "head",
          sw::ColumnParallelLinear(
              sw::ColumnParallelLinearOptions(shape.width, 256).gather_output(true), tensor))) {
  for (int64_t i = 0; i < shape.blocks; ++i) blocks->push_back(Block(shape, tensor));
  nn::init::normal_(tokens->weight, 0, 0.1);
  nn::init::normal_(positions->weight, 0, 0.1);
}

torch::Tensor TransformerImpl::forward(const torch::Tensor& bytes) {
  const auto x = tokens(bytes) + positions->weight.narrow(0, 0, bytes.size(1));
  return head(norm(blocks->forward(x)));
}
