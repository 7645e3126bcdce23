#pragma once

#include "layers/data_shard.h"
#include "layers/linear/matmul.h"
#include "shardwise/layers/linear.h"

namespace shardwise::detail {

/// All that a layer multiplies its input by, as the layer holds it. Only `weight` is always there.
struct LinearOperands {
  at::Tensor weight;
  at::Tensor bias = {};
  at::Tensor scales = {};                      // of an int8 weight
  std::shared_ptr<DataShard> data_shard = {};  // if `weight` and `scales` are split over `data`
  at::Tensor lora_a = {};
  at::Tensor lora_b = {};
  c10::ArrayRef<LoraBlock> lora_blocks = {};
};

/// The operands as products take them: whole over `data`, with the adapters in the input's dtype,
/// and with `lora_b` made block-diagonal and scaled. All of it is differentiable.
class ReadyOperands {
 public:
  /// It communicates if the weight is split over `data`.
  ReadyOperands(const LinearOperands& given, at::ScalarType dtype);

  /// The layer's output. With `Sums::Float32` there must be no bias.
  at::Tensor multiply(const at::Tensor& x, Sums sums) const;

  at::Tensor weight, bias, scales, lora_a, lora_b;
};

}  // namespace shardwise::detail
