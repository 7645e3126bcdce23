#pragma once

#include <functional>

namespace shardwise::detail {

/// Runs `callback` when the user's `backward()` ends, even if called from within a recomputation,
/// which is a backward pass of its own. It is dropped if the pass throws.
void at_end_of_backward(std::function<void()> callback);

}  // namespace shardwise::detail
