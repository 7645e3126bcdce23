#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "parallel/backend/call_scheduler.h"
#include "transport/liveness/fork_safety.h"

namespace shardwise::detail {

/// Runs on a thread just before a call's error is thrown to it, and may throw another. May be null.
using ErrorHook = void (*)();

/// The outcome of one call of the c10d backend. Its future's value is the list of its outputs.
class BackendWork : public c10d::Work {
 public:
  BackendWork(int rank, c10d::OpType type, std::vector<at::Tensor> outputs, ErrorHook on_error)
      : Work(rank, type), outputs_(std::move(outputs)), on_error_(on_error) {}

  /// Ends the waits, and runs the future's callbacks. `error` is null for a success.
  void complete(const std::exception_ptr& error);

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) final;
  bool isCompleted() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  std::vector<at::Tensor> result() final;

 protected:
  /// Does what a waiting thread can do to complete the call.
  virtual void make_progress(std::chrono::milliseconds timeout) = 0;

 private:
  /// It is true during the future's callbacks already, since those may wait for the call too.
  bool has_ended() const { return outcome_ && (!future_ || future_->completed()); }
  void await_end(std::chrono::milliseconds timeout);
  void complete_future(c10::ivalue::Future& future, const std::exception_ptr& error) const;

  OwningProcess owner_;
  std::vector<at::Tensor> outputs_;
  ErrorHook on_error_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // made when it is asked for
  std::optional<std::exception_ptr> outcome_;
};

class CollectiveWork final : public BackendWork {
 public:
  CollectiveWork(int rank, c10d::OpType type, std::vector<at::Tensor> outputs, ErrorHook on_error,
                 std::shared_ptr<CallScheduler> scheduler)
      : BackendWork(rank, type, std::move(outputs), on_error), scheduler_(std::move(scheduler)) {}

  /// Runs `call` and completes this work, unless the group has earlier calls to finish.
  bool run_if_idle(c10::function_ref<void()> call) {
    if (!scheduler_->run_if_idle([&] { keep_error_of(call); })) return false;
    complete(error_);
    return true;
  }

  /// Adds `call` to the scheduler.
  template <typename Call>
  void start(Call call, bool in_background) {
    auto run = [this, call = std::move(call)] { keep_error_of(call); };
    auto self = c10::intrusive_ptr<CollectiveWork>::reclaim_copy(this);
    number_ =
        scheduler_->add({std::move(run), [self] { self->complete(self->error_); }}, in_background);
  }

 private:
  void keep_error_of(c10::function_ref<void()> call) try { call(); } catch (...) {
    error_ = std::current_exception();
  }

  void make_progress(std::chrono::milliseconds timeout) override {
    // A call cannot be left half done, so a wait with a limit leaves it to the background.
    if (timeout == kNoTimeout) scheduler_->await(number_);
  }

  std::shared_ptr<CallScheduler> scheduler_;
  uint64_t number_ = 0;
  std::exception_ptr error_;
};

}  // namespace shardwise::detail
