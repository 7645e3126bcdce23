#pragma once

#include "transport/liveness/deadline.h"

// Python acts on Ctrl-C only between its own instructions, so a wait in C++ must end by itself.
namespace shardwise::detail {

/// From now on, notes the time of each SIGINT before the present handler runs. It does nothing if
/// the signal has no handler, since it then ends the process or is ignored.
void watch_interrupts();

/// Always false without `watch_interrupts`.
bool interrupted_since(Clock::time_point start);

inline constexpr const char* kInterrupted = "interrupted by Ctrl-C (SIGINT)";

}  // namespace shardwise::detail
