// Ranks are threads here, on a store that outlives them as torchrun's does.

#include "launch/rendezvous.h"

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>

#include "support/tensors.h"

namespace {

using shardwise::detail::RankInfo;
using shardwise::detail::Rendezvous;
using testing::Each;

class CountingStore : public c10d::HashStore {
 public:
  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    ++operations;
    HashStore::set(key, value);
  }
  std::vector<uint8_t> get(const std::string& key) override {
    ++operations;
    return HashStore::get(key);
  }
  int64_t add(const std::string& key, int64_t value) override {
    ++operations;
    return HashStore::add(key, value);
  }
  bool check(const std::vector<std::string>& keys) override {
    ++operations;
    return HashStore::check(keys);
  }
  c10::intrusive_ptr<Store> clone() override {
    return c10::intrusive_ptr<Store>::unsafe_reclaim_from_nonowning(this);
  }
  std::atomic<int> operations = 0;
};

class StartUp : public testing::Test {
 protected:
  /// Each rank's error, or else what rank 0 published for this start-up. Earlier ranks start first.
  std::vector<std::string> start_all(const std::vector<RankInfo>& infos) {
    const std::string token = "start-up " + std::to_string(++start_ups);
    std::vector<std::future<std::string>> ranks;
    for (const RankInfo& info : infos) {
      ranks.push_back(std::async(std::launch::async, [&]() -> std::string {
        try {
          Rendezvous rendezvous(store, info);
          if (info.rank == 0) rendezvous.publish("token", token);
          return rendezvous.fetch("token", 0);
        } catch (const sw::Error& error) {
          return error.what();
        }
      }));
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    std::vector<std::string> results;
    results.reserve(ranks.size());
    for (auto& rank : ranks) results.push_back(rank.get());
    return results;
  }

  static std::vector<RankInfo> infos(const std::vector<int>& ranks, int size, double timeout = 60) {
    std::vector<RankInfo> all;
    all.reserve(ranks.size());
    for (const int rank : ranks) all.push_back({rank, size, timeout, "same"});
    return all;
  }

  c10::intrusive_ptr<CountingStore> store = c10::make_intrusive<CountingStore>();
  int start_ups = 0;
};

TEST_F(StartUp, RestartsNeverSeeEarlierKeys) {
  EXPECT_THAT(start_all(infos({0, 1, 2}, 3)), Each("start-up 1"));
  EXPECT_THAT(start_all(infos({2, 1, 0}, 3)), Each("start-up 2"));
  EXPECT_THAT(start_all(infos({3, 1, 0, 2}, 4)), Each("start-up 3"));  // a node joined
  EXPECT_THAT(start_all(infos({1, 0}, 2)), Each("start-up 4"));
}

TEST_F(StartUp, AbsentRanksAreNamedAndTheNextTryWorks) {
  EXPECT_THAT(start_all(infos({0, 2}, 4, 1)), Each(Mentions("ranks 1, 3 of 4 did not arrive")));
  EXPECT_THAT(start_all(infos({1, 2}, 4, 1)), Each(Mentions("rank 0 of 4 did not arrive")));
  EXPECT_THAT(start_all(infos({3, 2, 1, 0}, 4)), Each("start-up 3"));
}

TEST_F(StartUp, AGenerationWhoseRankZeroWasKilledIsClosed) {
  const auto text = [](const std::string& value) {
    return std::vector<uint8_t>(value.begin(), value.end());
  };
  store->add("shardwise/generation", 1);
  store->set("shardwise/1/open", text(shardwise::detail::Segment::random_name() + " 2\nsame"));
  EXPECT_THAT(start_all(infos({1, 0}, 2)), Each("start-up 1"));
}

TEST_F(StartUp, TwoClaimsOfOneGpuFailOnAll) {
  auto ranks = infos({0, 1, 2}, 3);
  for (RankInfo& info : ranks) {
    info.claim = info.rank == 0 ? "gpu a" : "gpu b";
    info.claim_conflict = "shared";
  }
  EXPECT_THAT(start_all(ranks), Each("shared"));
  ranks[2].claim = "gpu c";
  EXPECT_THAT(start_all(ranks), Each("start-up 2"));
}

TEST_F(StartUp, StoreOperationsForEachRankDoNotGrow) {
  std::vector<int> ranks(64);
  std::iota(ranks.begin(), ranks.end(), 0);
  EXPECT_THAT(start_all(infos(ranks, 64)), Each("start-up 1"));
  EXPECT_LE(store->operations, 64 * 12);
}

TEST(OwnStore, ThreadsCanBeRanks) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  for (const std::string backend : {"shm", "gloo"}) {
    const auto rank_main = [&](int rank) {
      const sw::ProcessGroupManager groups({.backend = backend, .device = "cpu"}, store, rank, 3);
      return sw::all_reduce(torch::tensor(rank + 1), groups.data()).item<int>();
    };
    auto second = std::async(std::launch::async, rank_main, 1);
    auto third = std::async(std::launch::async, rank_main, 2);
    EXPECT_EQ(rank_main(0), 6);
    EXPECT_EQ(second.get(), 6);
    EXPECT_EQ(third.get(), 6);
  }
  EXPECT_THROW(sw::ProcessGroupManager({}, store, 3, 3), sw::ConfigError);
}

TEST(OwnStore, ThreadsThatTrainDoNotTakeEachOthersPassesForFailedOnes) {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  const auto rank_main = [&](int rank) {
    const sw::ProcessGroupManager groups({.tensor = 2, .device = "cpu"}, store, rank, 2);
    const Tensor x = torch::zeros({}).requires_grad_();
    for (int step = 0; step < 3; ++step) {
      const Tensor loss = sw::copy_to(x, groups.tensor());
      // Rank 1 starts its pass first, but reaches its first node last.
      const auto pause = [](int milliseconds) {
        std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
      };
      if (rank == 1) loss.register_hook([&](const Tensor&) { pause(100); });
      if (rank == 0) pause(50);
      loss.backward();
    }
    return x.grad().item<float>();
  };
  auto other = std::async(std::launch::async, rank_main, 1);
  EXPECT_EQ(rank_main(0), 6);
  EXPECT_EQ(other.get(), 6);
}

}  // namespace
