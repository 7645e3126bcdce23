#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace shardwise::detail {

/// Runs a process group's calls one at a time, in the order in which any threads added them.
///
/// A thread that waits for a call runs the calls up to it itself. A thread of the scheduler's own
/// runs those for which nobody is waiting yet. So a call that is waited for at once costs no switch
/// between threads, and one that is not still completes.
class CallScheduler : public std::enable_shared_from_this<CallScheduler> {
 public:
  /// It must not throw.
  using Call = std::function<void()>;

  /// Without `in_background`, the caller must go on to `run_until`.
  ///
  /// A call that is added from inside another, as by a future's callback, runs at once. That is its
  /// place too on a rank where the future was complete before it got the callback.
  void add(Call call, bool in_background);
  /// Returns once `is_done`, which must become true during one of the calls.
  void run_until(const std::function<bool()>& is_done);
  bool is_idle();
  /// Returns once all calls have run and been destroyed.
  void drain();
  /// Drains, and ends the thread.
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool is_in_call() const { return runner_ == std::this_thread::get_id(); }
  bool can_run() const { return !calls_.empty() && (runner_ == std::thread::id() || is_in_call()); }
  void run_next(Lock& lock);
  void serve();

  std::mutex mutex_;
  std::condition_variable has_calls_;   // for the scheduler's thread
  std::condition_variable call_ended_;  // for the others
  std::deque<Call> calls_;
  std::thread::id runner_;  // of the call in progress
  size_t unfinished_ = 0;
  bool closed_ = false;
  std::thread thread_;
};

}  // namespace shardwise::detail
