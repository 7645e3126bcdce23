#include "transport/liveness/blocking_worker.h"

#include <condition_variable>
#include <exception>
#include <mutex>
#include <utility>

#include "transport/liveness/block_sigpipe.h"
#include "transport/liveness/deadline.h"

namespace shardwise::detail {

struct BlockingWorker::State {
  std::mutex mutex;
  std::condition_variable changed;
  std::function<void()> task;
  std::exception_ptr error;
  bool busy = false;
  bool closed = false;

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return busy || closed; });
      if (closed) return;
      lock.unlock();
      try {
        task();
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      busy = false;
      changed.notify_all();
    }
  }
};

BlockingWorker::BlockingWorker() : state_(std::make_shared<State>()) {
  const BlockSigpipe for_the_thread;  // which starts Gloo's threads
  thread_ = std::thread(&State::serve, state_);
}

BlockingWorker::~BlockingWorker() {
  // After an abandoned task, the thread is detached and never exits, so the task's captures leak.
  // Destroying them could block, or could run during process exit.
  if (state_->task) {
    thread_.detach();
    return;
  }
  {
    const std::lock_guard lock(state_->mutex);
    state_->closed = true;
  }
  state_->changed.notify_all();
  thread_.join();
}

void BlockingWorker::run(std::function<void()> task, const std::function<void()>& poll) {
  const PollingScope polling;
  std::unique_lock lock(state_->mutex);
  state_->task = std::move(task);
  state_->busy = true;
  state_->changed.notify_all();
  while (!state_->changed.wait_for(lock, kPollInterval, [&] { return !state_->busy; })) {
    lock.unlock();
    running_time();  // as `polling` requires, even if `poll` checks no deadline
    poll();
    lock.lock();
  }
  state_->task = nullptr;
  if (state_->error) std::rethrow_exception(std::exchange(state_->error, nullptr));
}

}  // namespace shardwise::detail
