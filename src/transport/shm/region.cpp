#include "transport/shm/region.h"

#include <algorithm>
#include <bit>

#include "transport/shm/shm_buffers.h"

namespace shardwise::detail {

std::optional<Region> reserve_region(HostRegistry& registry, int size) {
  // 128 KiB per peer fits in the L2 cache, and is large enough that barriers are infrequent.
  const size_t peers = std::bit_ceil(static_cast<size_t>(size));
  const size_t preferred = std::min<size_t>(peers * (128 << 10), 1 << 20);
  const size_t minimum = std::max<size_t>(peers * ShmBuffers::kAlignment, 4 << 10);
  for (size_t capacity = preferred; capacity >= minimum; capacity /= 2) {
    const size_t bytes = ShmBuffers::bytes_for(size, capacity);
    // Leave room for the other groups, and for other programs, for as long as possible.
    const auto free_bytes = registry.segment().free_bytes();
    if (free_bytes && bytes > *free_bytes / 4 && capacity > minimum) continue;
    if (const auto offset = registry.allocate(bytes)) return Region{*offset, capacity};
  }
  return std::nullopt;
}

}  // namespace shardwise::detail
