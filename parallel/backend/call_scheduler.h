#pragma once

#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace shardwise::detail {

/// Runs a process group's calls one at a time, in the order in which any threads added them.
///
/// A thread that waits for the next call runs it itself, and background threads run the others. So
/// a call that is waited for at once costs no switch between threads, and one that is not still
/// completes.
class CallScheduler : public std::enable_shared_from_this<CallScheduler> {
 public:
  /// Neither function may throw.
  struct Call {
    std::function<void()> run;
    /// It follows `run`, beside the next call. It may block, and may add calls and wait for them.
    std::function<void()> callbacks;
  };

  /// Returns the call's number. Without `in_background`, the caller must go on to `await`.
  uint64_t add(Call call, bool in_background);
  /// Runs a call without callbacks on this thread, unless another is before it. It must not throw.
  bool run_if_idle(c10::function_ref<void()> run);
  /// Returns once that call's `run` has ended.
  void await(uint64_t number);
  bool is_idle();
  /// Returns once all calls have ended, with their callbacks, and have been destroyed.
  void drain();
  /// Drains, and ends the threads.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool has_no_calls() const { return calls_.empty() && started_ == ended_; }
  bool can_run() const { return !calls_.empty() && started_ == ended_; }
  /// Has a background thread look for a call. False if there can be no more, and all are busy.
  bool wake_thread();
  void await(uint64_t number, Lock& lock);
  /// Runs `run` as the next call, without the lock.
  void take_turn(c10::function_ref<void()> run, Lock& lock);
  void run_next(Lock& lock);
  void serve();

  std::mutex mutex_;
  std::condition_variable has_calls_;   // for the background threads
  std::condition_variable call_ended_;  // for the others
  std::deque<Call> calls_;
  uint64_t started_ = 0;
  uint64_t ended_ = 0;
  uint64_t destroyed_ = 0;
  size_t idle_threads_ = 0;
  bool closed_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace shardwise::detail
