#include "layers/linear/lora_blocks.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

namespace shardwise::detail {
namespace {

using at::Tensor;

/// Copies each block, times its scale, between the stacked form and the block-diagonal one.
Tensor move_blocks(const Tensor& from, c10::ArrayRef<LoraBlock> blocks, bool to_diagonal) {
  if (blocks.size() == 1 && blocks[0].rows == from.size(0)) return from * blocks[0].scale();
  int64_t width = 0;
  for (const LoraBlock& block : blocks) {
    width = to_diagonal ? width + block.rank : std::max(width, block.rank);
  }
  Tensor to = at::zeros({from.size(0), width}, from.options());
  int64_t column = 0;
  for (const LoraBlock& block : blocks) {
    const auto part = [&](const Tensor& x, bool is_diagonal) {
      return x.narrow(0, block.first_row, block.rows)
          .narrow(1, is_diagonal ? column : 0, block.rank);
    };
    part(to, to_diagonal).add_(part(from, !to_diagonal), block.scale());
    column += block.rank;
  }
  return to;
}

}  // namespace

Tensor block_diagonal(const Tensor& lora_b, c10::ArrayRef<LoraBlock> blocks) {
  return move_blocks(lora_b, blocks, /*to_diagonal=*/true);
}

Tensor diagonal_blocks(const Tensor& gradient, c10::ArrayRef<LoraBlock> blocks) {
  return move_blocks(gradient, blocks, /*to_diagonal=*/false);
}

}  // namespace shardwise::detail
