#pragma once

#include "parallel/groups/communicator.h"

namespace shardwise::detail {

/// The body of `all_reduce_`, for a collective that is built on it.
at::Tensor all_reduce_(CallContext& call, const at::Tensor& x, ReduceOp op);

}  // namespace shardwise::detail
