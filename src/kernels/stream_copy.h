#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace shardwise::detail {

/// Copies with non-temporal stores, which bypass the caches, on x86-64, and with `memcpy`
/// elsewhere. Call `end_streaming` before publishing the data.
inline void stream_copy(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#if defined(__x86_64__)
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % 64);
  if (done > 0) std::memcpy(to, from, done);
  for (; done + 64 <= bytes; done += 64) {
    for (size_t i = done; i < done + 64; i += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
  }
#endif
  if (done < bytes) std::memcpy(to + done, from + done, bytes - done);
}

/// Orders earlier non-temporal stores before later stores. A release store alone does not.
inline void end_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace shardwise::detail
