#pragma once

#include "schedule/schedule.h"

namespace shardwise::detail {

/// Whether a send returns at once, or waits for its receive, as on NCCL.
enum class Sends : uint8_t { Buffered, Blocking };

struct TimedAction {
  Action action;
  int start;  // for a receive, the time at which its data is sent
};

/// A run of a schedule in which each computation takes one unit of time, and transfers take none.
struct Timeline {
  std::vector<std::vector<TimedAction>> stages;
  bool deadlocks = false;  // then `stages` has only the actions that ran
  int duration = 0;

  /// The share of all stages' time in which they compute nothing.
  double idle_share() const;
};

Timeline simulate(const Schedule& schedule, Sends sends);

}  // namespace shardwise::detail
