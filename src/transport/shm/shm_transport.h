#pragma once

#include <memory>

#include "transport/job.h"
#include "transport/shm/region.h"
#include "transport/transport.h"

namespace shardwise::detail {

/// The transport for CPU tensors among members that all share the job's board.
std::unique_ptr<Transport> make_shm_transport(const Members& members, Region region);

}  // namespace shardwise::detail
