#pragma once

#include <chrono>
#include <thread>

#include "transport/liveness/deadline.h"

/// Whether `condition()` becomes true within `seconds`. It is tested every 10 ms.
template <typename Condition>
bool eventually(double seconds, Condition condition) {
  for (const shardwise::detail::Deadline deadline(seconds); !condition();) {
    if (deadline.passed()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return true;
}
