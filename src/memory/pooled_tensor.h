#pragma once

#include <ATen/core/Tensor.h>

namespace shardwise::detail {

/// A new, contiguous tensor of `like`'s dtype and device. A large one on the CPU is made of pages
/// that were used before, with or without a `MemoryPool`.
at::Tensor new_like(const at::Tensor& like, at::IntArrayRef shape);

}  // namespace shardwise::detail
