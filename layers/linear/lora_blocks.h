#pragma once

#include "shardwise/layers/linear.h"

// A layer's adapters are stacked: `lora_a` has one block of rows for each, and `lora_b` has each
// one's B in the rows of its segment. One product serves them all once B is block-diagonal.
namespace shardwise::detail {

/// `[rows, sum of the ranks]`, with each block times its scale. It is differentiable.
at::Tensor block_diagonal(const at::Tensor& lora_b, c10::ArrayRef<LoraBlock> blocks);
/// The gradient of `lora_b`, from that of its `block_diagonal`.
at::Tensor diagonal_blocks(const at::Tensor& gradient, c10::ArrayRef<LoraBlock> blocks);

}  // namespace shardwise::detail
