#pragma once

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include <algorithm>

#include "memory/pooled_tensor.h"
#include "transport/transport.h"

// For the transports that copy tensors, and their parts.
namespace shardwise::detail {

inline std::vector<at::Tensor> parts_of(const at::Tensor& x, SplitSizes split) {
  return x.split_with_sizes(split.sizes, split.dim);
}

/// Whether the parts of `x` already lie one after another in memory.
inline bool parts_are_contiguous(const at::Tensor& x, SplitSizes split) {
  const auto outer = x.sizes().slice(0, split.dim);
  return std::all_of(outer.begin(), outer.end(), [](int64_t size) { return size == 1; });
}

inline bool is_even(SplitSizes split) {
  return std::adjacent_find(split.sizes.begin(), split.sizes.end(), std::not_equal_to()) ==
         split.sizes.end();
}

/// `total` cut into `parts` lengths, the longer ones first.
inline std::vector<int64_t> even_lengths(int64_t total, int64_t parts) {
  std::vector<int64_t> lengths(parts, total / parts);
  for (int64_t part = 0; part < total % parts; ++part) ++lengths[part];
  return lengths;
}

/// Copies `parts` into the 1-D tensor `flat`, one after another.
inline void pack(at::TensorList parts, const at::Tensor& flat) {
  int64_t offset = 0;
  for (const at::Tensor& part : parts) {
    flat.narrow(0, offset, part.numel()).view(part.sizes()).copy_(part);
    offset += part.numel();
  }
}

/// Copies `flat` into `parts`. In `flat` the parts start `pitch` elements apart, or are back to
/// back if `pitch` is 0.
inline void unpack(const at::Tensor& flat, at::TensorList parts, int64_t pitch = 0) {
  int64_t offset = 0;
  for (const at::Tensor& part : parts) {
    part.copy_(flat.narrow(0, offset, part.numel()).view(part.sizes()));
    offset += pitch > 0 ? pitch : part.numel();
  }
}

/// `x` in the dtype in which it is summed. ATen would make this copy too, but outside the pool.
inline at::Tensor widened(const at::Tensor& x) {
  const auto dtype = at::toOpMathType(x.scalar_type());
  if (dtype == x.scalar_type()) return x;
  return new_like(at::empty({0}, x.options().dtype(dtype)), x.sizes()).copy_(x);
}

}  // namespace shardwise::detail
