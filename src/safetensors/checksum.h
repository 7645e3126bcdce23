#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardwise::detail {

/// A checksum of the Fletcher kind. With the bytes read as little-endian 32-bit words w[0], w[1]
/// and so on, it is the sum of w[i] and the sum of i * w[i], both modulo 2^64. It notices any
/// change to one or two words.
///
/// Unlike a hash, it is a sum over the bytes. So ranks that each read a slice of a tensor can add
/// up their checksums, and none has to read the rest.
struct Checksum {
  uint64_t sum = 0;
  uint64_t weighted = 0;

  /// Adds `bytes`, which start `offset` bytes into the whole. If `copy` is not null, the same pass
  /// also copies them there, past the caches.
  void add(uint64_t offset, std::string_view bytes, char* copy = nullptr);
  bool operator==(const Checksum&) const = default;

  /// 32 hexadecimal digits.
  std::string text() const;
  static std::optional<Checksum> from_text(std::string_view text);
};

}  // namespace shardwise::detail
