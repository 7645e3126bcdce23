#pragma once

#include <ATen/core/Tensor.h>

namespace shardwise::models::detail {

/// SwiGLU: the SiLU of the last dimension's first half, times its second half. Backward keeps only
/// `x`, and computes the SiLU again.
at::Tensor gated_silu(const at::Tensor& x);

}  // namespace shardwise::models::detail
