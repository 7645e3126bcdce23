#pragma once

#include "parallel/groups/communicator.h"

namespace shardwise::detail {

/// The body of `shardwise::broadcast_`.
at::Tensor broadcast_(CallContext& call, const at::Tensor& x, int root);

}  // namespace shardwise::detail
