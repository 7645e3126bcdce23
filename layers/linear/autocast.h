#pragma once

#include <ATen/autocast_mode.h>

namespace shardwise::detail {

/// `x` as autocast would give it to a matrix product. A custom function gets no autocast of its
/// own.
inline at::Tensor autocast(const at::Tensor& x) {
  const auto device = x.device().type();
  if (!at::autocast::is_autocast_enabled(device)) return x;
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), x, device);
}

}  // namespace shardwise::detail
