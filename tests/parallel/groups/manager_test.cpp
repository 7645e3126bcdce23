#include <filesystem>

#include "support/ranks.h"

namespace {

TEST(Manager, GroupsFollowTheGrid) {
  const int rank = world().rank();
  const int tensor = world().size() % 2 == 0 ? 2 : 1;
  const sw::ProcessGroupManager groups(test_layout(
      c10::str("{tensor: ", tensor, ", axes: {h: auto}, groups: {Both: [h, tensor]}}")));
  EXPECT_EQ(groups.tensor().size(), tensor);
  EXPECT_EQ(groups.tensor().rank(), rank % tensor);
  EXPECT_EQ(groups.group("h").rank(), rank / tensor);
  EXPECT_EQ(groups.group("h").ranks().front(), rank % tensor);
  EXPECT_EQ(groups.group("Both").ranks(), world().ranks());
  EXPECT_EQ(groups.data().ranks(), std::vector{rank});
  EXPECT_EQ(groups.group(sw::ParallelMode::Model).name(), "model");
  EXPECT_THAT(error_of<sw::ConfigError>([&] { groups.group("both"); }), Mentions("'both'", "Both"));
  const Tensor ranks = sw::all_gather(torch::tensor({rank}), 0, groups.group("h"));
  EXPECT_SAME(ranks, torch::arange(rank % tensor, world().size(), tensor));
}

TEST(Manager, UsesTheBackendThatWasAskedFor) {
  std::string expected = test_layout().backend;
  const std::string on_cpus = std::getenv("SHARDWISE_TEST_HOSTS") != nullptr ? "gloo" : "shm";
  if (expected == "auto") expected = shared_groups().device().is_cpu() ? on_cpus : "nccl";
  EXPECT_EQ(world().backend(), world().size() == 1 ? "none" : expected);
}

TEST(Manager, AloneIgnoresTheLauncher) {
  const auto groups = sw::ProcessGroupManager::alone(test_layout("{tensor: 8, axes: {h: 2}}"));
  EXPECT_EQ(groups.world().size(), 1);
  EXPECT_EQ(groups.group("h").size(), 1);
  EXPECT_SAME(sw::all_reduce(values({3}), groups.tensor()), values({3}));
}

TEST(Manager, AGroupOutlivesItsManager) {
  const sw::Group group = sw::ProcessGroupManager(test_layout()).world();
  EXPECT_SAME(sw::all_reduce(values({1}), group), values({world().size()}));
}

TEST(Manager, GroupsOfTheSameRanksDoNotMix) {
  const sw::ProcessGroupManager one(test_layout("{tensor: auto}"));
  const sw::ProcessGroupManager two(test_layout("{tensor: auto}"));
  for (int64_t i = 0; i < 100; ++i) {
    const auto first = sw::all_reduce_async(torch::tensor({i}), one.tensor());
    const auto second = sw::all_reduce_async(torch::tensor({-i}), one.model());
    EXPECT_SAME(sw::all_reduce(torch::tensor({7 * i}), two.tensor()),
                torch::tensor({7 * i * world().size()}));
    EXPECT_SAME(first.wait(), torch::tensor({i * world().size()}));
    EXPECT_SAME(second.wait(), torch::tensor({-i * world().size()}));
  }
}

TEST(Manager, ManagersInTurnLeakNoDescriptors) {
  const auto count_after_a_manager = [] {
    sw::barrier(sw::ProcessGroupManager(test_layout()).world());
    sw::barrier(world());
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  const auto first = count_after_a_manager();
  count_after_a_manager();
  EXPECT_EQ(count_after_a_manager(), first);
}

TEST(Manager, WorksWithoutCallChecksOrTimeout) {
  auto layout = test_layout("{check_calls: false, reduce_in_float32: false}");
  layout.timeout_seconds = sw::Layout::kNever;
  const sw::ProcessGroupManager groups(layout);
  const Tensor x = torch::ones({100'000}, doubles()).to(at::kBFloat16);
  EXPECT_SAME(sw::all_reduce(x, groups.world()), x * world().size());
  EXPECT_SAME(sw::all_gather(x.narrow(0, 0, world().rank()), 0, groups.world()),
              x.narrow(0, 0, world().size() * (world().size() - 1) / 2));
  sw::barrier(groups.world());
}

TEST(Manager, ALayoutThatDoesNotFitNamesBothNumbers) {
  EXPECT_THAT(
      error_of<sw::ConfigError>([] { sw::ProcessGroupManager{test_layout("{tensor: 7}")}; }),
      Mentions("<text>:1", "7 ranks", c10::str(" ", world().size(), ";")));
}

using Disagreeing = OnEachGroup;
WITH_PEERS(Disagreeing);

TEST_P(Disagreeing, LayoutsFailOnEveryRank) {
  const bool odd = world().rank() == world().size() - 1;
  const auto start = [&](const std::string& usual, const std::string& other) {
    return error_of<sw::ConfigError>(
        [&] { sw::ProcessGroupManager{test_layout(odd ? other : usual)}; });
  };
  EXPECT_THAT(start("{tensor: auto}", "{tensor: 1}"), Mentions("different layouts", "tensor: 1"));
  EXPECT_THAT(start("{}", "{check_calls: no}"),
              Mentions("check_calls: true", "check_calls: false"));
  EXPECT_THAT(start("{}", "{tensor: 7}"), Mentions("7 ranks"));
  // Two spellings of one layout agree.
  const sw::ProcessGroupManager groups(
      test_layout(odd ? "{tensor: auto}" : c10::str("{model: ", world().size(), "}")));
  EXPECT_EQ(groups.tensor().size(), world().size());
}

}  // namespace
