#pragma once

#include <vector>

#include "parallel/groups/communicator.h"
#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// Some of `group`'s ranks, this one among them, in rising order. Only they take part, and nobody
/// waits. Each `purpose` has its own order of calls. Without one, all the ranks are `group` itself.
Group subgroup(const Group& group, const std::vector<int>& ranks, const std::string& purpose = {});

/// The body of a send and of its receive, on a group of two. The receiver passes no tensors, and
/// gets new ones. Each may be undefined, and keeps its `requires_grad`. `about` must be the same on
/// both ranks.
std::vector<at::Tensor> transfer(CallContext& call, int sender,
                                 const std::vector<at::Tensor>& tensors,
                                 const std::string& about = {});

/// The body of `shardwise::shift`.
at::Tensor shift(CallContext& call, const at::Tensor& x, int offset);

}  // namespace shardwise::detail
