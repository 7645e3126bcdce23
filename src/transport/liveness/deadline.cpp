#include "transport/liveness/deadline.h"

#include <pthread.h>

#include <mutex>

namespace shardwise::detail {
namespace {

/// A gap between two readings counts for at most this long.
constexpr Clock::duration kLongestGap = 3 * kPollInterval;

struct RunningClock {
  /// Never destroyed, since abandoned threads may read it while the process exits.
  static RunningClock& instance() {
    static auto* const clock = [] {
      pthread_atfork([] { instance().mutex.lock(); }, [] { instance().mutex.unlock(); },
                     [] {
                       instance().pollers = 0;  // their threads are not in the child
                       instance().mutex.unlock();
                     });
      return new RunningClock;
    }();
    return *clock;
  }

  Clock::time_point read(int new_pollers) {
    const std::lock_guard lock(mutex);
    const auto now = Clock::now();
    if (pollers > 0) suspended += std::max(now - last_read, kLongestGap) - kLongestGap;
    pollers += new_pollers;
    last_read = now;
    return now - suspended;
  }

  std::mutex mutex;
  int pollers = 0;
  Clock::time_point last_read;
  Clock::duration suspended = {};
};

}  // namespace

PollingScope::PollingScope() { RunningClock::instance().read(1); }

PollingScope::~PollingScope() { RunningClock::instance().read(-1); }

Clock::time_point running_time() { return RunningClock::instance().read(0); }

}  // namespace shardwise::detail
