#pragma once

#include "parallel/groups/communicator.h"
#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// `barrier` in the background.
std::shared_ptr<Work> start_barrier(const Group& group);

}  // namespace shardwise::detail
