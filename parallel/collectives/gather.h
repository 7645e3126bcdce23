#pragma once

#include "parallel/groups/communicator.h"
#include "shardwise/parallel/partition.h"

namespace shardwise::detail {

/// The body of `all_gather_list`, for a collective that is built on it.
std::vector<at::Tensor> all_gather_list(CallContext& call, const at::Tensor& x);

/// An all-gather in place: `x` is whole, and each rank has written its own part along `dim`.
void all_gather_(const at::Tensor& x, int64_t dim, const Group& group, const Partition& partition);

}  // namespace shardwise::detail
