#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>

#include "launch/environment.h"
#include "transport/job.h"

namespace shardwise::detail {

/// A connection to the job's store. If the launcher serves none, rank 0 does, until its process
/// ends: a later manager's ranks could otherwise connect to a server that is about to close.
c10::intrusive_ptr<c10d::Store> open_store(const Launch& launch, double timeout_seconds);

/// For jobs whose store rank 0 serves. That process waits a while at its exit for the other ranks
/// to drop their leases, since a group that has not connected yet still needs the store.
std::shared_ptr<void> lease_store(const Job& job, int world_size);

}  // namespace shardwise::detail
