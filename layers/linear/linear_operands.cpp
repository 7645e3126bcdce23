#include "layers/linear/linear_operands.h"

#include "layers/linear/autocast.h"
#include "layers/linear/lora_blocks.h"

namespace shardwise::detail {

using at::Tensor;

ReadyOperands::ReadyOperands(const LinearOperands& given, at::ScalarType dtype)
    : weight(given.weight), bias(given.bias), scales(given.scales) {
  if (given.data_shard) {
    // The scales come first, or their call would wait for the next layer's weight.
    if (scales.defined()) scales = given.data_shard->gather(scales);
    weight = autocast(given.data_shard->gather_for_forward(weight));
  }
  if (!given.lora_a.defined()) return;
  lora_a = given.lora_a.to(dtype);
  lora_b = block_diagonal(given.lora_b, given.lora_blocks).to(dtype);
}

Tensor ReadyOperands::multiply(const Tensor& x, Sums sums) const {
  Tensor y;
  if (scales.defined()) {
    y = forward_matmul(x, weight, {}).mul_(scales);
    if (bias.defined()) y.add_(bias);
  } else {
    y = sums == Sums::Float32 ? float32_forward_matmul(autocast(x), autocast(weight))
                              : forward_matmul(x, weight, bias);
  }
  if (!lora_a.defined()) return y;
  return from_rows(add_matmul(as_rows(y), forward_matmul(as_rows(x), lora_a, {}), lora_b.t()), x);
}

}  // namespace shardwise::detail
