#pragma once

#include <algorithm>
#include <chrono>

namespace shardwise::detail {

using Clock = std::chrono::steady_clock;

/// How often a waiting rank checks whether a peer has failed.
constexpr std::chrono::milliseconds kPollInterval{100};

/// A moment after which a wait gives up. An infinite timeout becomes ten years.
class Deadline {
 public:
  explicit Deadline(double seconds)
      : end_(Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                std::chrono::duration<double>(std::min(seconds, 3.2e8)))) {}

  bool passed() const { return Clock::now() >= end_; }

  /// Never zero, which c10d takes for "no limit".
  std::chrono::milliseconds left() const {
    return std::max(std::chrono::ceil<std::chrono::milliseconds>(end_ - Clock::now()),
                    std::chrono::milliseconds(1));
  }

 private:
  Clock::time_point end_;
};

}  // namespace shardwise::detail
