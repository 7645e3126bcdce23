#pragma once

#include <ATen/core/Tensor.h>

// Sums over all of `[N, C, ...]` but the channels, which stay accurate over millions of values.
// They are differentiable. If no derivative is being recorded, float32 on the CPU takes a single
// pass.
namespace shardwise::detail {

/// `[C]` to `[N, C, 1, ...]`, for use with `x`. Its backward is such an accurate sum too.
at::Tensor per_channel(const at::Tensor& values, const at::Tensor& x);

/// Each channel's mean, and its sum of squared deviations from that. Both are 0 without values.
std::pair<at::Tensor, at::Tensor> channel_moments(const at::Tensor& x);

/// Each channel's sum of `weights`, and of `weights * (x - center)`. `center` is `[C]`.
std::pair<at::Tensor, at::Tensor> weighted_channel_sums(const at::Tensor& weights,
                                                        const at::Tensor& x,
                                                        const at::Tensor& center);

}  // namespace shardwise::detail
