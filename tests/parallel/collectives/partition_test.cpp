#include "support/tensors.h"

namespace {

using sw::Partition;
using testing::ElementsAre;

TEST(Partition, EvenFollowsTensorSplit) {
  for (int64_t n = 0; n < 12; ++n) {
    for (int64_t ranks = 1; ranks < 6; ++ranks) {
      const auto parts = torch::arange(n).tensor_split(ranks);
      const auto partition = Partition::even(n, ranks);
      EXPECT_EQ(partition.total(), n);
      for (int64_t rank = 0; rank < ranks; ++rank) {
        EXPECT_EQ(partition.size(rank), parts[rank].numel());
        EXPECT_EQ(partition.offset(rank), parts[rank].storage_offset());
      }
    }
  }
}

TEST(Partition, PiecesAreNeverCut) {
  EXPECT_THAT(Partition::even(192, 2, 3).sizes(), ElementsAre(128, 64));
  EXPECT_THAT(Partition::even(8, 4, 2).sizes(), ElementsAre(4, 4, 0, 0));
}

TEST(Partition, BadArgumentsAreNamed) {
  EXPECT_THAT(error_of<sw::Error>([] { Partition::even(10, 2, 3); }), Mentions("10", "3 equal"));
  EXPECT_THROW(Partition::even(-1, 2), sw::Error);
  EXPECT_THROW(Partition::even(4, 0), sw::Error);
  EXPECT_THROW(Partition::even(4, 2, 0), sw::Error);
  EXPECT_THROW(Partition::from_sizes({1, -1}), sw::Error);
  EXPECT_THROW(Partition::from_sizes({}), sw::Error);
  EXPECT_THAT(error_of<sw::Error>([] { Partition::from_sizes({1, 3}).size(2); }),
              Mentions("rank 2"));
}

}  // namespace
