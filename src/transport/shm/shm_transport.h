#pragma once

#include <memory>

#include "transport/job.h"
#include "transport/shm/region.h"
#include "transport/transport.h"

namespace shardwise::detail {

/// The shared-memory transport, for CPU tensors. All members must be in the same `HostRegistry`.
std::unique_ptr<Transport> make_shm_transport(const Members& members, Region region);

}  // namespace shardwise::detail
