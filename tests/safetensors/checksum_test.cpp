#include "safetensors/checksum.h"

#include <cstring>
#include <random>

#include "support/errors.h"

namespace {

using shardwise::detail::Checksum;

/// The definition in the manual.
Checksum by_definition(std::string bytes) {
  bytes.resize((bytes.size() + 3) / 4 * 4);
  Checksum total;
  for (size_t i = 0; i < bytes.size() / 4; ++i) {
    uint32_t word = 0;
    std::memcpy(&word, bytes.data() + 4 * i, 4);
    total.sum += word;
    total.weighted += i * word;
  }
  return total;
}

TEST(Checksum, SlicesOfAnyLengthAddUpToTheDefinition) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::string bytes(random() % (trial == 0 ? 3'000'000 : 700), '\0');
    for (char& byte : bytes) byte = static_cast<char>(trial % 5 == 1 ? 0xff : random());
    Checksum total;
    for (size_t end = bytes.size(); end > 0;) {
      const size_t start = random() % end;
      total.add(start, std::string_view(bytes).substr(start, end - start));
      end = start;
    }
    EXPECT_EQ(total, by_definition(bytes)) << trial;
    EXPECT_EQ(Checksum::from_text(total.text()), total);
  }
  EXPECT_FALSE(Checksum::from_text(std::string(32, 'g')));
}

TEST(Checksum, CopiesWhileItSumsAtAnyOffsetAndAlignment) {
  std::string bytes(1000, 0);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i * 7 + i / 256);
  for (size_t offset = 0; offset < 4; ++offset) {
    for (size_t shift = 0; shift < 64; ++shift) {
      std::string copy(shift + bytes.size() + 1, '-');
      Checksum plain;
      Checksum copying;
      plain.add(offset, bytes);
      copying.add(offset, bytes, copy.data() + shift);
      ASSERT_EQ(copying, plain);
      ASSERT_EQ(copy, std::string(shift, '-') + bytes + '-');
    }
  }
}

}  // namespace
