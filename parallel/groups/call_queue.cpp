#include "parallel/groups/call_queue.h"

namespace shardwise::detail {

CallQueue::~CallQueue() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void CallQueue::push(std::function<void()> call) {
  {
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) thread_ = std::thread(&CallQueue::run_loop, this);
    calls_.push_back(std::move(call));
    ++unfinished_;
  }
  changed_.notify_all();
}

void CallQueue::drain() {
  if (is_idle()) return;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return is_idle(); });
}

bool CallQueue::drains_within(std::chrono::milliseconds limit) {
  if (is_idle()) return true;
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, limit, [&] { return is_idle(); });
}

void CallQueue::run_loop() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closed_ || !calls_.empty(); });
    if (calls_.empty()) return;
    auto call = std::move(calls_.front());
    calls_.pop_front();
    lock.unlock();
    call();
    call = nullptr;
    lock.lock();
    --unfinished_;
    changed_.notify_all();
  }
}

}  // namespace shardwise::detail
