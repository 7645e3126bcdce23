#pragma once

#include <ATen/autocast_mode.h>

namespace shardwise::detail {

/// Casts `x` as autocast would for a matmul. Autocast does not cast a custom function's inputs.
/// `x` may be undefined.
inline at::Tensor autocast(const at::Tensor& x) {
  if (!x.defined()) return x;
  const auto device = x.device().type();
  if (!at::autocast::is_autocast_enabled(device)) return x;
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), x, device);
}

/// The dtype of `autocast(x)`.
inline at::ScalarType autocast_dtype(const at::Tensor& x) {
  const auto device = x.device().type();
  const bool is_cast =
      at::autocast::is_autocast_enabled(device) && at::autocast::is_eligible(x, device);
  return is_cast ? at::autocast::get_autocast_dtype(device) : x.scalar_type();
}

}  // namespace shardwise::detail
