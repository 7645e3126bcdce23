#pragma once

#include <ATen/core/Tensor.h>

namespace shardwise::models::detail {

/// Whether the kernels of `inference` may do a training step on `x`, inside a custom function.
/// LibTorch has no forward-mode derivatives for those.
inline bool suits_row_kernels(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && x.numel() > 0 && !x._fw_grad(0).defined();
}

}  // namespace shardwise::models::detail
