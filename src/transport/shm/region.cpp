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

std::optional<Region> find_or_reserve_region(HostRegistry& registry, std::span<const int> ranks,
                                             const std::string& key) {
  // An offset is a multiple of the page size, so its low bits can hold the capacity's exponent.
  constexpr uint64_t kExponentBits = 63;
  const auto word = registry.shared_word(ranks.front(), std::hash<std::string>()(key));
  if (!word) return std::nullopt;
  const int size = static_cast<int>(ranks.size());
  if (const auto own = *word == 0 ? reserve_region(registry, size) : std::nullopt) {
    uint64_t none = 0;
    if (!word->compare_exchange_strong(none, own->offset | std::countr_zero(own->capacity)))
      registry.segment().release(own->offset, ShmBuffers::bytes_for(size, own->capacity));
  }
  if (*word == 0) return std::nullopt;
  return Region{*word & ~kExponentBits, size_t{1} << (*word & kExponentBits)};
}

}  // namespace shardwise::detail
