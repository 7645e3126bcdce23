#pragma once

#include <optional>

#include "transport/liveness/host_registry.h"

namespace shardwise::detail {

/// The location of one group's `ShmBuffers` in the host's shared-memory segment.
struct Region {
  size_t offset;
  size_t capacity;  // of each buffer; there are two for each rank
};

/// Reserves a region for `size` ranks, with smaller buffers if /dev/shm is nearly full. Empty if
/// even the smallest do not fit.
std::optional<Region> reserve_region(HostRegistry& registry, int size);

}  // namespace shardwise::detail
