#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>

#include "launch/environment.h"
#include "transport/job.h"

namespace shardwise::detail {

/// Connects to the job's store. If the launcher does not serve one, rank 0 does. It keeps serving
/// until its process exits, or a later manager's ranks could connect to a closing server.
c10::intrusive_ptr<c10d::Store> open_store(const Launch& launch, double timeout_seconds);

/// Keeps the store that rank 0 serves available until the result is destroyed. At exit, rank 0
/// waits up to 30 s (1 s after a failure) for the other ranks to drop their leases, because a group
/// that has not connected yet still needs the store.
std::shared_ptr<void> lease_store(const Job& job, int world_size);

}  // namespace shardwise::detail
