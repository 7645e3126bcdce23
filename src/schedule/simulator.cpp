#include "schedule/simulator.h"

#include <algorithm>
#include <array>
#include <deque>
#include <optional>

namespace shardwise::detail {
namespace {

bool is_send(Action::Kind kind) {
  return kind == Action::SendActivations || kind == Action::SendGradients;
}

class Simulation {
 public:
  Simulation(const Schedule& schedule, Sends sends)
      : schedule_(schedule), sends_(sends), clocks_(schedule.size()), inboxes_(schedule.size()) {
    timeline_.stages.resize(schedule.size());
  }

  Timeline run() && {
    for (bool has_moved = true; has_moved;) {
      has_moved = false;
      for (size_t stage = 0; stage < schedule_.size(); ++stage) {
        while (advance(stage)) has_moved = true;
      }
    }
    for (size_t stage = 0; stage < schedule_.size(); ++stage) {
      timeline_.deadlocks |= next_of(stage).has_value();
      timeline_.duration = std::max(timeline_.duration, clocks_[stage]);
    }
    return std::move(timeline_);
  }

 private:
  std::optional<Action> next_of(size_t stage) const {
    if (stage >= schedule_.size()) return std::nullopt;
    const size_t done = timeline_.stages[stage].size();
    return done < schedule_[stage].size() ? std::optional(schedule_[stage][done]) : std::nullopt;
  }

  /// Runs the stage's next action, unless that has to wait.
  bool advance(size_t stage) {
    const auto action = next_of(stage);
    if (!action) return false;
    const auto start = action->computes()      ? clocks_[stage]++
                       : is_send(action->kind) ? send(stage, *action)
                                               : receive(stage, *action);
    if (start) timeline_.stages[stage].push_back({*action, *start});
    return start.has_value();
  }

  std::optional<int> send(size_t stage, Action action) {
    const bool goes_back = action.kind == Action::SendGradients;
    const size_t peer = goes_back ? stage - 1 : stage + 1;
    const Action partner{goes_back ? Action::ReceiveGradients : Action::ReceiveActivations,
                         action.micro_batch};
    if (sends_ == Sends::Blocking) {
      if (next_of(peer) != partner) return std::nullopt;
      clocks_[stage] = std::max(clocks_[stage], clocks_[peer]);
    }
    inboxes_.at(peer)[goes_back ? 1 : 0].push_back({partner, clocks_[stage]});
    return clocks_[stage];
  }

  std::optional<int> receive(size_t stage, Action action) {
    auto& inbox = inboxes_[stage][action.kind == Action::ReceiveGradients ? 1 : 0];
    if (inbox.empty() || inbox.front().action != action) return std::nullopt;
    const int sent = inbox.front().start;
    inbox.pop_front();
    clocks_[stage] = std::max(clocks_[stage], sent);
    return sent;
  }

  const Schedule& schedule_;
  Sends sends_;
  std::vector<int> clocks_;
  std::vector<std::array<std::deque<TimedAction>, 2>> inboxes_;  // activations, gradients
  Timeline timeline_;
};

}  // namespace

double Timeline::idle_share() const {
  int64_t busy = 0;
  for (const auto& actions : stages)
    busy += std::ranges::count_if(actions, &Action::computes, &TimedAction::action);
  return 1 - static_cast<double>(busy) / static_cast<double>(duration * std::ssize(stages));
}

Timeline simulate(const Schedule& schedule, Sends sends) {
  return Simulation(schedule, sends).run();
}

}  // namespace shardwise::detail
