#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "parallel/backend/process_group.h"

namespace shardwise::detail {

/// `make_c10d_backend`, with what the Python package adds. The backend's `waitForPendingWorks`
/// returns once no collective is left.
c10::intrusive_ptr<c10d::Backend> make_backend(const BackendSetup& setup);

/// Fails the group if `backend`, which `make_backend` made, has unfinished collectives. A rank that
/// ends by an exception calls it, because its peers may never make those calls.
void abandon_pending_calls(c10d::Backend& backend);

}  // namespace shardwise::detail
