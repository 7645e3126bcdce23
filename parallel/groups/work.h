#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/liveness/failure_detector.h"
#include "transport/liveness/fork_safety.h"

namespace shardwise::detail {

/// The outcome of one background call, shared by its `Pending` and whoever runs it.
class Work {
 public:
  using Tensors = std::vector<at::Tensor>;
  /// Gets `true` again and again during a long `wait`, and `false` at its end.
  using OnBlock = std::function<void(bool blocks)>;

  /// With a `stream`, the call runs on it, after the work that the current stream has queued so
  /// far. `failure` is given if the job's failure aborts the kernels on that stream.
  Work(const at::Tensor& input, std::optional<c10::Stream> stream,
       std::shared_ptr<const FirstFailure> failure, OnBlock on_block);
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  /// Warns of an error that nobody waited for.
  ~Work();

  void run(const std::function<Tensors()>& call) noexcept;
  const Tensors& wait();
  /// Throws the call's error if it already has one. Neither the host nor a stream waits.
  void throw_if_failed() {
    if (is_ready() && error_) wait();
  }
  /// Whether the call has ended within `limit`. It does not throw the call's error.
  bool ends_within(std::chrono::milliseconds limit);
  bool is_ready() const { return ready_.load(std::memory_order_acquire); }

 private:
  OwningProcess owner_;
  std::optional<c10::Stream> stream_;
  std::shared_ptr<const FirstFailure> failure_;
  OnBlock on_block_;
  std::optional<c10::Event> done_;
  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<bool> ready_ = false;
  std::atomic<bool> waited_ = false;
  Tensors results_;
  std::exception_ptr error_;
};

}  // namespace shardwise::detail
