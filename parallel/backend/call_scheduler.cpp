#include "parallel/backend/call_scheduler.h"

#include <sched.h>

#include <utility>

namespace shardwise::detail {
namespace {

/// How many calls this thread is running or destroying. It cannot wait for those to end.
thread_local int calls_on_this_thread = 0;

}  // namespace

void CallScheduler::add(Call call, bool in_background) {
  Lock lock(mutex_);
  if (is_in_call()) {
    lock.unlock();
    return call();
  }
  if (in_background && !thread_.joinable())
    thread_ = std::thread(&CallScheduler::serve, shared_from_this());
  calls_.push_back(std::move(call));
  ++unfinished_;
  lock.unlock();
  if (in_background) has_calls_.notify_one();
}

void CallScheduler::run_next(Lock& lock) {
  Call call = std::move(calls_.front());
  calls_.pop_front();
  const std::thread::id outer = std::exchange(runner_, std::this_thread::get_id());
  ++calls_on_this_thread;
  lock.unlock();
  call();
  lock.lock();
  runner_ = outer;
  if (!calls_.empty()) has_calls_.notify_one();
  call_ended_.notify_all();

  // Freeing a tensor may wait for Python's lock, so the next call must not wait for that.
  lock.unlock();
  call = nullptr;
  lock.lock();
  --calls_on_this_thread;
  if (--unfinished_ == 0) call_ended_.notify_all();
}

void CallScheduler::run_until(const std::function<bool()>& is_done) {
  Lock lock(mutex_);
  while (!is_done()) {
    if (can_run()) {
      run_next(lock);
    } else {
      call_ended_.wait(lock);
    }
  }
}

void CallScheduler::serve() {
  // On waking, it then does not preempt the thread that added the call, which may be about to run
  // the call itself.
  const sched_param parameters{};
  if (sched_getscheduler(0) == SCHED_OTHER) sched_setscheduler(0, SCHED_BATCH, &parameters);
  Lock lock(mutex_);
  while (true) {
    has_calls_.wait(lock, [&] { return closed_ || can_run(); });
    if (!can_run()) return;
    run_next(lock);
  }
}

bool CallScheduler::is_idle() {
  const Lock lock(mutex_);
  return calls_.empty() && runner_ == std::thread::id();
}

void CallScheduler::drain() {
  run_until([&] { return calls_on_this_thread > 0 ? calls_.empty() : unfinished_ == 0; });
}

void CallScheduler::close() {
  drain();
  Lock lock(mutex_);
  closed_ = true;
  std::thread thread = std::move(thread_);
  lock.unlock();
  has_calls_.notify_one();
  if (thread.joinable()) calls_on_this_thread > 0 ? thread.detach() : thread.join();
}

}  // namespace shardwise::detail
