#include "parallel/backend/backend_work.h"

#include "shardwise/errors.h"
#include "transport/liveness/interrupt.h"
#include "util/text.h"

namespace shardwise::detail {

void BackendWork::complete_future(c10::ivalue::Future& future,
                                  const std::exception_ptr& error) const {
  if (error) return future.setError(error);
  future.markCompleted(outputs_);
}

void BackendWork::complete(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  outcome_ = exception_ = error;
  const auto future = future_;
  lock.unlock();
  if (future) complete_future(*future, error);
  finish(error);
}

c10::intrusive_ptr<c10::ivalue::Future> BackendWork::getFuture() {
  const std::lock_guard lock(mutex_);
  if (future_) return future_;
  future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  if (outcome_) complete_future(*future_, *outcome_);  // it has no callbacks yet
  return future_;
}

bool BackendWork::isCompleted() {
  const std::lock_guard lock(mutex_);
  return has_ended();
}

void BackendWork::await_end(std::chrono::milliseconds timeout) {
  const auto start = Clock::now();
  make_progress(timeout);
  const auto pause = timeout == kNoTimeout ? kPollInterval : std::min(timeout, kPollInterval);
  std::unique_lock lock(mutex_);
  while (!cv_.wait_for(lock, pause, [&] { return has_ended(); })) {
    if (interrupted_since(start)) throw Error(concat("wait: ", kInterrupted));
    if (timeout != kNoTimeout && Clock::now() >= start + timeout) {
      throw Error(concat("wait: timed out after ", timeout.count(), " ms; the call (",
                         c10d::opTypeToString(opType_), ") is still in progress"));
    }
  }
}

bool BackendWork::wait(std::chrono::milliseconds timeout) try {
  if (owner_.is_inherited())
    throw Error("wait: a forked child cannot wait for a call that its rank started");
  if (!BackendWork::isCompleted()) await_end(timeout);
  if (*outcome_) std::rethrow_exception(*outcome_);
  return true;
} catch (...) {
  if (on_error_ != nullptr) on_error_();
  throw;
}

std::vector<at::Tensor> BackendWork::result() {
  const std::lock_guard lock(mutex_);
  if (!outcome_) throw Error("result: the call has not ended; wait() for it first");
  return outputs_;
}

}  // namespace shardwise::detail
