#include "parallel/groups/work.h"

#include <c10/core/StreamGuard.h>

#include "shardwise/errors.h"
#include "shardwise/parallel/pending.h"
#include "transport/liveness/deadline.h"
#include "transport/streams.h"

namespace shardwise::detail {

Work::Work(const at::Tensor& input, std::optional<c10::Stream> stream,
           std::shared_ptr<const FirstFailure> failure, OnBlock on_block)
    : stream_(stream), failure_(std::move(failure)), on_block_(std::move(on_block)) {
  if (!stream_) return;
  order_streams(current_stream(stream_->device()), *stream_);
  mark_used_on(input, *stream_);
}

Work::~Work() {
  if (!error_ || waited_) return;
  try {
    std::rethrow_exception(error_);
  } catch (const PeerError&) {
    return;  // the group's next call throws the same error
  } catch (const std::exception& error) {
    TORCH_WARN("an async call that nobody waited for failed: ", error.what());
  }
}

void Work::run(const std::function<Tensors()>& call) noexcept {
  try {
    const c10::OptionalStreamGuard guard(stream_);
    results_ = call();
    if (stream_) done_.emplace(stream_->device_type()).record(*stream_);
  } catch (...) {
    error_ = std::current_exception();
  }
  {
    const std::lock_guard lock(mutex_);
    ready_.store(true, std::memory_order_release);
  }
  finished_.notify_all();
}

bool Work::ends_within(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  return finished_.wait_for(lock, limit, [&] { return is_ready(); });
}

const Work::Tensors& Work::wait() {
  waited_ = true;
  if (!is_ready()) {
    if (owner_.is_inherited())
      throw Error("wait: a forked child cannot wait for a call that its rank started");
    while (!ends_within(kPollInterval)) on_block_(true);
    on_block_(false);
  }
  if (error_) std::rethrow_exception(error_);
  if (failure_ && failure_->has_happened)
    throw PeerError("wait: the job has failed, so this result is not valid: " + failure_->cause);
  if (stream_) {
    const c10::Stream current = current_stream(stream_->device());
    done_->block(current);
    for (const at::Tensor& result : results_) mark_used_on(result, current);
  }
  return results_;
}

const std::vector<at::Tensor>& wait_for(Work& work) { return work.wait(); }

bool is_ready(const Work& work) { return work.is_ready(); }

}  // namespace shardwise::detail
