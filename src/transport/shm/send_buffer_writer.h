#pragma once

#include <array>
#include <cstdint>

#include "transport/shm/block.h"

namespace shardwise::detail {

/// Fills an outbox in whichever of two ways is quicker just now.
///
/// A plain store must first take its cache line back from the peer that read it last. That is cheap
/// between cores that share a cache, but between chiplets or sockets it costs several times a store
/// straight to memory. A virtual machine's cores move between the two cases unannounced, so the
/// writer times itself. Readers need not know which way was taken.
class SendBufferWriter {
 public:
  /// As `block.read(offset, limit, send_buffer)`. `send_buffer` is aligned to 64 bytes.
  void write(const Block& block, size_t offset, size_t limit, std::byte* send_buffer);

 private:
  /// Seconds a byte in the last two copies. The lesser counts, since one may have been interrupted.
  using Costs = std::array<double, 2>;
  Costs plain_ = {};
  Costs streaming_ = {};
  uint32_t copies_ = 0;
};

}  // namespace shardwise::detail
