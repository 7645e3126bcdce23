#include "schedule/balance.h"

#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <random>

namespace {

using shardwise::detail::balance_layers;
using testing::ElementsAre;

TEST(Balance, EqualLayersAreDealtEvenlyAndLaterStagesGetTheRest) {
  EXPECT_THAT(balance_layers(std::vector(10, 1.0), 4), ElementsAre(2, 2, 3, 3));
  EXPECT_THAT(balance_layers({1, 1, 1, 1, 1, 1, 20}, 3), ElementsAre(3, 3, 1));
  EXPECT_THAT(balance_layers({0, 0, 0}, 3), ElementsAre(1, 1, 1));
}

TEST(Balance, NoOtherDivisionHasACheaperCostliestStage) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<double> costs(1 + random() % 9);
    for (double& cost : costs) cost = static_cast<double>(random() % 10);
    const int stages = 1 + static_cast<int>(random() % costs.size());
    const auto costliest = [&](unsigned starts) {
      double most = 0;
      double stage = 0;
      for (size_t i = 0; i < costs.size(); ++i) {
        stage = costs[i] + ((starts >> i & 1) != 0 ? 0 : stage);
        most = std::max(most, stage);
      }
      return most;
    };
    double best = INFINITY;
    for (unsigned starts = 1; starts < 1U << costs.size(); starts += 2) {
      if (std::popcount(starts) == stages) best = std::min(best, costliest(starts));
    }
    unsigned chosen = 0;
    int64_t next = 0;
    for (const int64_t count : balance_layers(costs, stages)) {
      chosen |= 1U << next;
      next += count;
    }
    ASSERT_EQ(next, std::ssize(costs));
    ASSERT_EQ(std::popcount(chosen), stages);
    ASSERT_EQ(costliest(chosen), best);
  }
}

}  // namespace
