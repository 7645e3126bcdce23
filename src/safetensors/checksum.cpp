#include "safetensors/checksum.h"

#include <algorithm>
#include <cstring>
#include <iomanip>

#include "kernels/stream_copy.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr size_t kLanes = 8;
constexpr size_t kWordsInBlock = 2 * kLanes;
constexpr size_t kBlockBytes = 4 * kWordsInBlock;
using Lanes = uint64_t __attribute__((vector_size(kBlockBytes)));

// A running sum of the running sums gives each block the weight `blocks - its index`, without a
// multiplication. Each lane holds two words. The high ones are summed alone too, and the low ones'
// sums are the difference.
#if defined(__x86_64__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void add_blocks(Checksum& total, uint64_t first_word, const char* bytes, size_t blocks,
                char* copy) {
  Lanes both = {};
  Lanes both_weighted = {};
  Lanes high = {};
  Lanes high_weighted = {};
  for (size_t block = 0; block < blocks; ++block) {
    Lanes words;
    std::memcpy(&words, bytes + block * kBlockBytes, kBlockBytes);
    both += words;
    both_weighted += both;
    high += words >> 32;
    high_weighted += high;
    if (copy == nullptr) continue;
    stream_copy(reinterpret_cast<std::byte*>(copy) + block * kBlockBytes,
                reinterpret_cast<const std::byte*>(bytes) + block * kBlockBytes, kBlockBytes);
  }
  const Lanes low = both - (high << 32);
  const Lanes low_weighted = both_weighted - (high_weighted << 32);
  for (size_t lane = 0; lane < kLanes; ++lane) {
    const uint64_t end = first_word + blocks * kWordsInBlock + 2 * lane;
    total.sum += low[lane] + high[lane];
    total.weighted += end * low[lane] + (end + 1) * high[lane] -
                      kWordsInBlock * (low_weighted[lane] + high_weighted[lane]);
  }
}

void add_bytes(Checksum& total, uint64_t offset, std::string_view bytes) {
  for (const char byte : bytes) {
    const uint64_t value = uint64_t{static_cast<unsigned char>(byte)} << (offset % 4 * 8);
    total.sum += value;
    total.weighted += offset++ / 4 * value;
  }
}

}  // namespace

void Checksum::add(uint64_t offset, std::string_view bytes, char* copy) {
  const size_t head = std::min<size_t>(bytes.size(), (4 - offset % 4) % 4);
  const size_t blocks = (bytes.size() - head) / kBlockBytes;
  const size_t done = head + blocks * kBlockBytes;
  add_bytes(*this, offset, bytes.substr(0, head));
  add_blocks(*this, (offset + head) / 4, bytes.data() + head, blocks,
             copy == nullptr ? nullptr : copy + head);
  add_bytes(*this, offset + done, bytes.substr(done));
  if (copy == nullptr) return;
  bytes.copy(copy, head);
  bytes.copy(copy + done, bytes.size() - done, done);
  end_streaming();
}

std::string Checksum::text() const {
  return concat(std::hex, std::setfill('0'), std::setw(16), sum, std::setw(16), weighted);
}

std::optional<Checksum> Checksum::from_text(std::string_view text) {
  if (text.size() != 32) return std::nullopt;
  Checksum parsed;
  const char* const digits = &text.front();
  std::from_chars(digits, digits + 16, parsed.sum, 16);
  std::from_chars(digits + 16, digits + 32, parsed.weighted, 16);
  return parsed.text() == text ? std::optional(parsed) : std::nullopt;
}

}  // namespace shardwise::detail
