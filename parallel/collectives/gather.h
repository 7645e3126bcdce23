#pragma once

#include "parallel/groups/communicator.h"

namespace shardwise::detail {

/// The body of `all_gather_list`, for a collective that is built on it.
std::vector<at::Tensor> all_gather_list(CallContext& call, const at::Tensor& x);

}  // namespace shardwise::detail
