#include "transport/shm/send_buffer_writer.h"

#include <vector>

#include "support/errors.h"

namespace {

using namespace shardwise::detail;

// Enough copies that the writer takes both ways, from sources of every alignment.
TEST(SendBufferWriter, BothWaysCopyExactlyTheBytesAskedFor) {
  constexpr size_t kRoom = 20'000;
  std::vector<std::byte> source(2 * kRoom);
  for (size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(i % 251 + 1);
  SendBufferWriter writer;
  for (size_t offset = 0; offset < 100; ++offset) {
    const size_t bytes = 17'000 + 3 * offset;
    alignas(64) std::array<std::byte, kRoom> send_buffer{};
    writer.write(Block::flat(source.data(), offset + bytes), offset, kRoom, send_buffer.data());
    EXPECT_EQ(std::memcmp(send_buffer.data(), source.data() + offset, bytes), 0) << offset;
    EXPECT_EQ(send_buffer[bytes], std::byte{0});
  }
}

}  // namespace
