#include "parallel/backend/call_scheduler.h"

#include <sched.h>

#include <utility>

namespace shardwise::detail {
namespace {

/// A further thread starts only while all others are in callbacks.
constexpr size_t kMaxThreads = 8;

/// Whether this thread is in a call's callbacks or its destructor, whose end it cannot wait for.
thread_local bool is_in_callbacks = false;

}  // namespace

uint64_t CallScheduler::add(Call call, bool in_background) {
  Lock lock(mutex_);
  const uint64_t number = started_ + calls_.size();
  calls_.push_back(std::move(call));
  // A callback may go on to wait for the call's future, and no other thread would run the call.
  if (in_background && !wake_thread() && is_in_callbacks) await(number, lock);
  return number;
}

bool CallScheduler::wake_thread() {
  if (idle_threads_ > 0) {
    has_calls_.notify_one();
    return true;
  }
  if (threads_.size() == kMaxThreads) return false;
  threads_.emplace_back(&CallScheduler::serve, shared_from_this());
  ++idle_threads_;
  return true;
}

void CallScheduler::take_turn(c10::function_ref<void()> run, Lock& lock) {
  ++started_;
  lock.unlock();
  run();
  lock.lock();
  ++ended_;
  if (!calls_.empty()) wake_thread();
  call_ended_.notify_all();
}

bool CallScheduler::run_if_idle(c10::function_ref<void()> run) {
  Lock lock(mutex_);
  if (!has_no_calls()) return false;
  take_turn(run, lock);
  ++destroyed_;
  return true;
}

void CallScheduler::run_next(Lock& lock) {
  Call call = std::move(calls_.front());
  calls_.pop_front();
  take_turn(call.run, lock);

  // Freeing a tensor may wait for Python's lock, so that too is done beside the next call.
  lock.unlock();
  const bool outer = std::exchange(is_in_callbacks, true);
  call.callbacks();
  call = {};
  is_in_callbacks = outer;
  lock.lock();
  if (++destroyed_ == started_) call_ended_.notify_all();
}

void CallScheduler::await(uint64_t number) {
  Lock lock(mutex_);
  await(number, lock);
}

void CallScheduler::await(uint64_t number, Lock& lock) {
  while (ended_ <= number) {
    // The program's own threads leave other calls alone, whose callbacks might wait for them.
    if (can_run() && (started_ == number || is_in_callbacks)) {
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
    --idle_threads_;
    if (!can_run()) return;
    run_next(lock);
    ++idle_threads_;
  }
}

bool CallScheduler::is_idle() {
  const Lock lock(mutex_);
  return has_no_calls();
}

void CallScheduler::drain() {
  Lock lock(mutex_);
  if (const uint64_t added = started_ + calls_.size(); added > 0) await(added - 1, lock);
  if (is_in_callbacks) return;
  call_ended_.wait(lock, [&] { return calls_.empty() && destroyed_ == started_; });
}

void CallScheduler::close() {
  drain();
  Lock lock(mutex_);
  closed_ = true;
  std::vector<std::thread> threads = std::exchange(threads_, {});
  lock.unlock();
  has_calls_.notify_all();
  for (std::thread& thread : threads) is_in_callbacks ? thread.detach() : thread.join();
}

}  // namespace shardwise::detail
