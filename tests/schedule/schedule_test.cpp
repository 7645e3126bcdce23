#include "schedule/schedule.h"

#include <gmock/gmock.h>

#include <map>
#include <random>

#include "schedule/simulator.h"
#include "support/stress.h"

namespace {

using shardwise::detail::Action;
using shardwise::detail::make_schedule;
using shardwise::detail::Schedule;
using shardwise::detail::ScheduleKind;
using shardwise::detail::Sends;
using shardwise::detail::simulate;

constexpr auto k1f1b = ScheduleKind::OneForwardOneBackward;

/// Whether the stage does each action once for each micro-batch, in order, and after its inputs.
bool is_complete(const std::vector<Action>& actions, bool is_first, bool is_last, int micro_batches,
                 bool trains) {
  std::array<int, 7> done{};
  for (const auto [kind, index] : actions) {
    const auto has = [&, index = index](Action::Kind earlier) { return done.at(earlier) > index; };
    const bool is_ready = kind == Action::Forward ? is_first || has(Action::ReceiveActivations)
                          : kind == Action::Backward
                              ? has(Action::Forward) && (is_last || has(Action::ReceiveGradients))
                          : kind == Action::SendActivations ? has(Action::Forward)
                          : kind == Action::SendGradients || kind == Action::WeightGradient
                              ? has(Action::Backward)
                              : true;
    if (!is_ready || done.at(kind)++ != index) return false;
  }
  const auto count = [&](bool applies) { return applies ? micro_batches : 0; };
  return done == std::array{micro_batches,
                            count(trains),
                            count(trains),
                            count(!is_last),
                            count(!is_first),
                            count(trains && !is_first),
                            count(trains && !is_last)};
}

/// The most micro-batches that have had their forward pass, but not yet `release`.
int most_held(const std::vector<Action>& actions, Action::Kind release) {
  int held = 0;
  int most = 0;
  for (const Action& action : actions) {
    held += action.kind == Action::Forward ? 1 : action.kind == release ? -1 : 0;
    most = std::max(most, held);
  }
  return most;
}

void check_schedules(int stages, int micro_batches) {
  SCOPED_TRACE(testing::Message() << stages << " stages, " << micro_batches << " micro-batches");
  std::map<ScheduleKind, int> durations;
  for (const auto kind : {ScheduleKind::ForwardOnly, k1f1b, ScheduleKind::ZeroBubble}) {
    const Schedule schedule = make_schedule(kind, stages, micro_batches);
    const auto timeline = simulate(schedule, Sends::Blocking);
    ASSERT_FALSE(timeline.deadlocks);
    ASSERT_EQ(simulate(schedule, Sends::Buffered).duration, timeline.duration);
    durations[kind] = timeline.duration;
    const bool trains = kind != ScheduleKind::ForwardOnly;
    for (int stage = 0; stage < stages; ++stage) {
      const auto& actions = schedule[stage];
      ASSERT_TRUE(is_complete(actions, stage == 0, stage + 1 == stages, micro_batches, trains));
      if (!trains) continue;
      ASSERT_EQ(most_held(actions, Action::Backward), std::min(stages - stage, micro_batches));
      ASSERT_EQ(most_held(actions, Action::WeightGradient),
                std::min(kind == k1f1b ? stages - stage : stages, micro_batches));
    }
  }
  ASSERT_EQ(durations[ScheduleKind::ForwardOnly], micro_batches + stages - 1);
  ASSERT_EQ(durations[k1f1b], 3 * (micro_batches + stages - 1));
  ASSERT_LE(durations[ScheduleKind::ZeroBubble], durations[k1f1b]);
  if (micro_batches >= stages) {
    ASSERT_EQ(durations[ScheduleKind::ZeroBubble], 3 * micro_batches + stages - 1);
  }
}

TEST(Schedule, NeverDeadlocksAndMeetsItsBoundsOfTimeAndMemory) {
  for (int stages = 1; stages <= stress_count(8, 64); ++stages) {
    for (int micro_batches = 1; micro_batches <= stress_count(20, 256); ++micro_batches)
      ASSERT_NO_FATAL_FAILURE(check_schedules(stages, micro_batches));
  }
  std::mt19937 random(1);
  for (int round = 0; round < 20; ++round) {
    const int stages = std::uniform_int_distribution(9, 64)(random);
    check_schedules(stages, std::uniform_int_distribution(1, 256)(random));
  }
  for (const int micro_batches : {1, 63, 256}) check_schedules(64, micro_batches);
}

TEST(Simulator, FindsTwoSendsThatWaitForEachOther) {
  const Schedule both_send_first = {{{Action::SendActivations, 0}, {Action::ReceiveGradients, 0}},
                                    {{Action::SendGradients, 0}, {Action::ReceiveActivations, 0}}};
  EXPECT_FALSE(simulate(both_send_first, Sends::Buffered).deadlocks);
  EXPECT_TRUE(simulate(both_send_first, Sends::Blocking).deadlocks);
  const Schedule wrong_micro_batch = {{{Action::SendActivations, 0}},
                                      {{Action::ReceiveActivations, 1}}};
  EXPECT_TRUE(simulate(wrong_micro_batch, Sends::Buffered).deadlocks);
}

TEST(Simulator, GivesTheIdleShare) {
  const auto idle = [](ScheduleKind kind) {
    return simulate(make_schedule(kind, 2, 8), Sends::Blocking).idle_share();
  };
  EXPECT_NEAR(idle(k1f1b), 1.0 / 9, 1e-12);
  EXPECT_NEAR(idle(ScheduleKind::ZeroBubble), 1.0 / 25, 1e-12);
}

}  // namespace
