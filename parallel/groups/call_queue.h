#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace shardwise::detail {

/// Runs a group's background calls in order, on a thread that starts with the first of them.
class CallQueue {
 public:
  CallQueue() = default;
  CallQueue(const CallQueue&) = delete;
  CallQueue& operator=(const CallQueue&) = delete;
  /// Finishes what is queued.
  ~CallQueue();

  /// `call` must not throw.
  void push(std::function<void()> call);
  bool is_idle() const { return unfinished_.load(std::memory_order_acquire) == 0; }
  /// Returns once all calls have run. Each has its own deadline.
  void drain();
  /// Whether they have all run within `limit`.
  bool drains_within(std::chrono::milliseconds limit);

 private:
  void run_loop();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> calls_;
  std::atomic<size_t> unfinished_ = 0;
  bool closed_ = false;
  std::thread thread_;
};

}  // namespace shardwise::detail
