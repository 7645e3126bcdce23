#include "parallel/sharding/replicas.h"

#include "support/ranks.h"

namespace {

using sw::detail::Replicas;

// The answers come from the ranks' own shards: two ranks hold the same shard if their values are
// equal.
TEST(Replicas, FollowTheShardsThatTheRanksHold) {
  const int ranks = world().size();
  const sw::ProcessGroupManager groups(
      test_layout(c10::str("{tensor: ", ranks % 2 == 0 ? 2 : 1, ", data: auto}")));
  const auto over = [](int64_t dim, const sw::Group& group) {
    return sw::Split{dim, sw::Partition::even(4, group.size()), group};
  };
  const std::vector<sw::Placement> placements = {
      {},
      {over(0, groups.tensor())},
      {over(0, groups.data())},
      {over(1, groups.world())},
      {over(1, groups.tensor()), over(0, groups.data())}};
  for (const sw::Placement& placement : placements) {
    const auto shards =
        sw::all_gather_list(sw::local_part(random_tensor({4, 4}, 0), placement), groups.world());
    const Replicas replicas(placement, groups);
    std::vector<int> replica_of;  // how many earlier ranks hold the same shard
    for (int rank = 0; rank < ranks; ++rank) {
      const auto is_same = [&](const Tensor& shard) { return shard.equal(shards[rank]); };
      EXPECT_EQ(replicas.first_holder(rank),
                std::ranges::find_if(shards, is_same) - shards.begin());
      EXPECT_EQ(replicas.count(), std::ranges::count_if(shards, is_same));
      replica_of.push_back(std::count_if(shards.begin(), shards.begin() + rank, is_same));
      for (int other = 0; other <= rank; ++other) {
        EXPECT_EQ(replicas.in_same_replica(rank, other), replica_of[rank] == replica_of[other]);
      }
    }
    for (const sw::Group& axis : groups.axes()) {
      EXPECT_EQ(replicas.spans(axis), shards[axis.ranks()[0]].equal(shards[axis.ranks()[1]]));
    }
  }
}

}  // namespace
