#include "transport/shm/outbox_writer.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include "transport/deadline.h"

namespace shardwise::detail {
namespace {

/// Smaller copies are too short to time.
constexpr size_t kLeastTimed = 16 << 10;
/// One copy in this many tries the way that is not in use. Odd, so that both buffers take turns.
constexpr uint32_t kTrialPeriod = 33;
/// Streaming must win by this much, since it makes the reader go to memory too.
constexpr double kStreamingMargin = 1.5;

/// Copies past the caches, where the processor can, and orders the copy before later stores.
void stream_copy(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#if defined(__x86_64__)
  for (; done + 64 <= bytes; done += 64) {
    for (size_t i = done; i < done + 64; i += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
  }
  _mm_sfence();  // release order does not cover these stores
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace

void OutboxWriter::write(const Block& block, size_t offset, size_t limit, std::byte* outbox) {
  const size_t bytes = block.available(offset, limit);
  if (bytes < kLeastTimed || !block.is_flat()) return block.read(offset, limit, outbox);

  const bool streaming_wins =
      std::min(plain_[0], plain_[1]) > kStreamingMargin * std::min(streaming_[0], streaming_[1]);
  const bool streams = streaming_wins != (++copies_ % kTrialPeriod == 0);
  const auto start = Clock::now();
  if (streams) {
    stream_copy(outbox, block.data + offset, bytes);
  } else {
    std::memcpy(outbox, block.data + offset, bytes);
  }
  const std::chrono::duration<double> spent = Clock::now() - start;
  Costs& costs = streams ? streaming_ : plain_;
  costs = {costs[1], spent.count() / static_cast<double>(bytes)};
}

}  // namespace shardwise::detail
