#pragma once

#include <ATen/Functions.h>

namespace shardwise::detail {

/// The dtype in which autograd takes the gradient of `x`. After `use_float32_gradients` it is
/// float32 for a 16-bit parameter.
inline at::ScalarType gradient_dtype(const at::Tensor& x) {
  return x.requires_grad() && x.is_leaf() ? x.grad_dtype().value_or(x.scalar_type())
                                          : x.scalar_type();
}

inline at::TensorOptions gradient_options(const at::Tensor& x) {
  return x.options().dtype(gradient_dtype(x));
}

/// What a rank that did not use `parameter` contributes.
inline at::Tensor zero_gradient(const at::Tensor& parameter) {
  return at::zeros_like(parameter.detach(), gradient_options(parameter));
}

}  // namespace shardwise::detail
