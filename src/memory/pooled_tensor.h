#pragma once

#include <ATen/core/Tensor.h>

namespace shardwise::detail {

/// An uninitialized, contiguous tensor with the dtype and device of `like`. A CPU tensor of 128 KiB
/// or more comes from the page pool, whether or not a `MemoryPool` exists.
at::Tensor new_like(const at::Tensor& like, at::IntArrayRef shape);

/// No operator makes those CPU tensors, so an observer of operators misses them. If `observer` is
/// not null, it is given each one that this thread makes from now on.
void observe_new_tensors(void (*observer)(const at::Tensor&));

}  // namespace shardwise::detail
