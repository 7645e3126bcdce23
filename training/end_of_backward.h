#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace shardwise::detail {

/// Runs `callback` when the user's `backward()` ends. It is dropped if the pass throws.
void at_end_of_backward(std::function<void()> callback);

/// Runs a backward pass inside the user's, as activation checkpointing does. Callbacks that are
/// queued during it wait for the end of the outer pass.
void nested_backward(const std::vector<at::Tensor>& outputs,
                     const std::vector<at::Tensor>& gradients);

}  // namespace shardwise::detail
