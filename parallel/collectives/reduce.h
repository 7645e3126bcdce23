#pragma once

#include "parallel/groups/communicator.h"
#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// The body of `all_reduce_`, for a collective that is built on it.
at::Tensor all_reduce_(CallContext& call, const at::Tensor& x, ReduceOp op);

/// `all_reduce_async_`, for a caller that needs more of the call than a `Pending` shows. `x` must
/// not need a gradient.
std::shared_ptr<Work> start_all_reduce_(const at::Tensor& x, const Group& group, ReduceOp op);

}  // namespace shardwise::detail
