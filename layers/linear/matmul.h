#pragma once

#include <ATen/core/Tensor.h>

namespace shardwise::detail {

/// `at::linear` on a split layer's own part, and quicker for one token on the CPU.
at::Tensor local_matmul(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias = {});

}  // namespace shardwise::detail
