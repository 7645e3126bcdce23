#include "schedule/schedule.h"

#include <algorithm>
#include <tuple>

#include "schedule/simulator.h"

namespace shardwise::detail {
namespace {

/// A stage's actions, with each receive just before its use and each send just after its source.
std::vector<Action> plain_order(ScheduleKind kind, int stage, int stages, int micro_batches) {
  std::vector<Action> actions;
  const auto add = [&](Action::Kind what, int micro_batch, bool applies = true) {
    if (applies) actions.push_back({what, micro_batch});
  };
  const bool has_previous = stage > 0;
  const bool has_next = stage + 1 < stages;
  const auto forward = [&](int micro_batch) {
    add(Action::ReceiveActivations, micro_batch, has_previous);
    add(Action::Forward, micro_batch);
    add(Action::SendActivations, micro_batch, has_next);
  };

  const bool trains = kind != ScheduleKind::ForwardOnly;
  const int warm_up = trains ? std::min(stages - stage - 1, micro_batches) : micro_batches;
  for (int i = 0; i < warm_up; ++i) forward(i);
  if (!trains) return actions;

  // A later stage holds fewer micro-batches, so it has room to put off more weight gradients. They
  // fill the time at the end, in which it would wait for the earlier stages.
  const bool postpones = kind == ScheduleKind::ZeroBubble;
  const int delay = postpones ? std::min(stage, micro_batches) : 0;
  for (int i = 0; i < micro_batches; ++i) {
    if (warm_up + i < micro_batches) forward(warm_up + i);
    add(Action::ReceiveGradients, i, has_next);
    add(Action::Backward, i);
    add(Action::WeightGradient, i, !postpones);
    add(Action::SendGradients, i, has_previous);
    add(Action::WeightGradient, i - delay, postpones && i >= delay);
  }
  for (int i = micro_batches - delay; i < micro_batches; ++i) add(Action::WeightGradient, i);
  return actions;
}

}  // namespace

// In the plain order, two neighbours would both send first, and deadlock unless sends are buffered.
// So that order is simulated with buffers, and each receive then moves up to the time of its send.
// All stages now meet their transfers in one common order, so the earliest can always go ahead.
Schedule make_schedule(ScheduleKind kind, int stages, int micro_batches) {
  Schedule schedule;
  for (int stage = 0; stage < stages; ++stage)
    schedule.push_back(plain_order(kind, stage, stages, micro_batches));
  Timeline timeline = simulate(schedule, Sends::Buffered);

  for (int stage = 0; stage < stages; ++stage) {
    const auto place = [stage](const TimedAction& timed) {
      const Action::Kind what = timed.action.kind;
      const bool with_next = what == Action::SendActivations || what == Action::ReceiveGradients;
      const bool goes_back = what == Action::SendGradients || what == Action::ReceiveGradients;
      return std::tuple(timed.start, timed.action.computes(), with_next ? stage : stage - 1,
                        goes_back);
    };
    std::vector<TimedAction>& actions = timeline.stages[stage];
    std::ranges::sort(actions, {}, place);
    std::ranges::transform(actions, schedule[stage].begin(), &TimedAction::action);
  }
  return schedule;
}

}  // namespace shardwise::detail
