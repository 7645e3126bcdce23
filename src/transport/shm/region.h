#pragma once

#include <optional>

#include "transport/liveness/host_registry.h"

namespace shardwise::detail {

/// Where in a host's segment one group's mailboxes lie.
struct Region {
  size_t offset;
  size_t capacity;  // of each buffer; there are two for each rank
};

/// Reserves a region for `size` ranks: a smaller one when room is short, or none.
std::optional<Region> reserve_region(HostRegistry& registry, int size);

}  // namespace shardwise::detail
