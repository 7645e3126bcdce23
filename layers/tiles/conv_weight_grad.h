#pragma once

#include <ATen/core/Tensor.h>

// A 2-D convolution's weight gradient as matrix products. Without AVX-512, oneDNN's own code for
// channels-last tensors runs at a sixth to a half of the speed of its forward pass.
namespace shardwise::detail {

/// Whether `conv_weight_grad` takes this input and weight, and is the faster code for them here.
bool suits_conv_weight_grad(const at::Tensor& x, const at::Tensor& weight, at::IntArrayRef stride,
                            int64_t groups);

/// It has the strides of `weight`, and no derivative.
at::Tensor conv_weight_grad(const at::Tensor& out_grad, const at::Tensor& x,
                            const at::Tensor& weight, at::IntArrayRef stride,
                            at::IntArrayRef padding, at::IntArrayRef dilation);

}  // namespace shardwise::detail
