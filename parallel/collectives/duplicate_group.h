#pragma once

#include <string>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// A new group of the same two or more ranks, whose calls are ordered independently of `group`'s,
/// as with `MPI_Comm_dup`. It never uses NCCL. Both add to the same counters. All ranks of `group`
/// call it.
Group duplicate_group(const Group& group, const std::string& name);

}  // namespace shardwise::detail
