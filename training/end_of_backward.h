#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace shardwise::detail {

/// Runs `callback` when the user's `backward()` ends. It is dropped if the pass throws.
void at_end_of_backward(std::function<void()> callback);

}  // namespace shardwise::detail
