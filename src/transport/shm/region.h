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

/// The same for ranks that have no way to tell each other of it. Whichever of `ranks` comes first
/// reserves the region, and the others find it by `key`.
std::optional<Region> find_or_reserve_region(HostRegistry& registry, std::span<const int> ranks,
                                             const std::string& key);

}  // namespace shardwise::detail
