#include <fstream>

#include "support/errors.h"
#include "support/process.h"
#include "transport/shm/region.h"
#include "transport/shm/shm_buffers.h"

namespace {

namespace fs = std::filesystem;
using namespace shardwise::detail;

TEST(Segment, OnlyAbandonedSegmentsAreRemoved) {
  const std::string live = Segment::random_name();
  const fs::path abandoned = "/dev/shm/" + Segment::random_name();
  const fs::path strangers = abandoned.string() + ".txt";
  const auto segment = Segment::attach(live, 3);
  std::ofstream(abandoned) << "x";
  std::ofstream(strangers) << "x";
  Segment::remove_abandoned();
  EXPECT_FALSE(fs::exists(abandoned));
  EXPECT_TRUE(fs::remove(strangers));
  EXPECT_EQ(fs::status("/dev/shm/" + live).permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

TEST(Segment, TheLastRankToGoRemovesTheName) {
  const std::string name = Segment::random_name();
  auto first = HostRegistry::attach(name, 0, 3);
  auto second = HostRegistry::attach(name, 1, 3);
  EXPECT_TRUE(first->has(1));
  EXPECT_FALSE(first->has(2));
  EXPECT_EQ(first->exit_reason(1), std::nullopt);
  second.reset();
  EXPECT_THAT(first->exit_reason(1).value_or(""), Mentions("rank 1 left early"));
  EXPECT_TRUE(fs::exists("/dev/shm/" + name));
  first.reset();
  EXPECT_FALSE(fs::exists("/dev/shm/" + name));
}

TEST(Segment, AGroupReservesAtMostFourMebibytesARank) {
  const auto registry = HostRegistry::attach(Segment::random_name(), 0, 1);
  for (const int size : {2, 3, 8, 17}) {
    const auto region = reserve_region(*registry, size);
    ASSERT_TRUE(region);
    EXPECT_LE(ShmBuffers::bytes_for(size, region->capacity), size * (size_t{4} << 20));
  }
}

}  // namespace
