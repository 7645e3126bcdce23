#pragma once

#include <ATen/Functions.h>

// A row of a weight is stored as codes from -127 to 127, and one float32 scale.
namespace shardwise::detail {

/// The greatest absolute value of each row, in float32. It makes no copy of the weight.
inline at::Tensor row_maxima(const at::Tensor& weight) {
  if (weight.numel() == 0) return at::zeros({weight.size(0)}, weight.options().dtype(at::kFloat));
  return at::maximum(weight.amax(1), weight.amin(1).neg()).to(at::kFloat).abs();
}

inline at::Tensor scales_of(const at::Tensor& maxima) { return maxima / 127; }

/// A row of zeros gets codes of 0. So does one that is not finite, whose scale then gives NaN.
inline void encode_rows(const at::Tensor& codes, const at::Tensor& weight,
                        const at::Tensor& scales) {
  const at::Tensor steps = weight.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  codes.copy_(steps.div_(scales.unsqueeze(1)).nan_to_num_(0).clamp_(-127, 127).round_());
}

}  // namespace shardwise::detail
