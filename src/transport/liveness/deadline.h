#pragma once

#include <algorithm>
#include <chrono>

namespace shardwise::detail {

using Clock = std::chrono::steady_clock;

/// How often a waiting rank checks whether a peer has failed.
constexpr std::chrono::milliseconds kPollInterval{100};

/// Declares that some thread calls `running_time`, or checks a `Deadline`, about every
/// `kPollInterval`. A much longer gap between two calls then shows that the process was suspended.
class PollingScope {
 public:
  PollingScope();
  PollingScope(const PollingScope&) = delete;
  PollingScope& operator=(const PollingScope&) = delete;
  ~PollingScope();
};

/// A clock that leaves out the suspensions that a `PollingScope` has shown. So a job that is
/// stopped as a whole, by Ctrl-Z or a scheduler, does not time out when it resumes.
Clock::time_point running_time();

/// A moment of `running_time` after which a wait gives up. An infinite timeout becomes ten years.
class Deadline {
 public:
  explicit Deadline(double seconds)
      : end_(running_time() + std::chrono::duration_cast<Clock::duration>(
                                  std::chrono::duration<double>(std::min(seconds, 3.2e8)))) {}

  bool passed() const { return running_time() >= end_; }

  /// Never zero, which c10d takes for "no limit".
  std::chrono::milliseconds left() const {
    return std::max(std::chrono::ceil<std::chrono::milliseconds>(end_ - running_time()),
                    std::chrono::milliseconds(1));
  }

 private:
  Clock::time_point end_;
};

}  // namespace shardwise::detail
