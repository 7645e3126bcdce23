#pragma once

#include <torch/torch.h>

/// The values that the Python peers draw with the same seed.
inline torch::Tensor seeded_normal(at::IntArrayRef shape, int64_t seed) {
  return torch::randn(shape, at::detail::createCPUGenerator(seed));
}
