#include "parallel/groups/communicator.h"

#include <ATen/Functions.h>
#include <ATen/ThreadLocalState.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "transport/call_report.h"
#include "transport/local_transports.h"
#include "transport/streams.h"
#include "util/require.h"

namespace shardwise::detail {

std::shared_ptr<Communicator> Communicator::single_rank(const std::string& name, int rank,
                                                        c10::Device device) {
  return std::make_shared<Communicator>(Options{.name = name,
                                                .members = {nullptr, name, {rank}, 0},
                                                .device = device,
                                                .check_calls = false,
                                                .host = make_single_rank_transport()});
}

Communicator::Communicator(Options options)
    : options_(std::move(options)),
      detector_(options_.members.job ? options_.members.job->detector.get() : nullptr),
      staged_(make_staged_transport(*options_.host, options_.members.rank)) {}

Communicator::~Communicator() {
  // Queued calls may wait for peers that are themselves waiting for this rank.
  if (std::uncaught_exceptions() > 0 && !queue_.is_idle()) {
    detector_->fail(threw_exception(members().job->rank));
  }
  queue_.drain();
  options_.host.reset();  // peers must see that this rank has left before NCCL waits for them
}

std::string Communicator::error_prefix(std::string_view operation,
                                       const std::string& caller) const {
  const int world_rank = members().ranks[members().rank];
  return concat(operation, caller.empty() ? "" : " in ", caller, " on group '", name(), "' (rank ",
                world_rank, ")");
}

void Communicator::refuse_forked_child(std::string_view operation) const {
  if (!owner_.is_inherited()) return;
  throw Error(error_prefix(operation, CallScope::current()) +
              ": this process is a forked child of the rank; only the process that made the "
              "ProcessGroupManager may use its groups");
}

Communicator::InUseGuard::InUseGuard(Communicator& communicator, std::string_view operation)
    : communicator_(communicator) {
  // A group of one has no order to keep, so any number of threads may use it.
  if (communicator.members().size() == 1) return;
  communicator.refuse_forked_child(operation);
  if (communicator.in_use_.exchange(true, std::memory_order_acquire)) {
    throw Error(communicator.error_prefix(operation, CallScope::current()) +
                ": another thread is in a call on this group, so the ranks cannot agree on the "
                "order; use the group from one thread at a time, or give each its own manager");
  }
}

Communicator::CallRecorder::CallRecorder(Communicator& communicator, const CallSignature& signature,
                                         int64_t bytes)
    : communicator_(communicator),
      span_(signature.operation, communicator.name(), bytes),
      passes_to_settle_(signature.passes_to_settle) {
  // A failed job's log stays as it was, for the other ranks' reports.
  if (communicator.detector_ == nullptr || communicator.detector_->failed()) return;
  log_id_ = communicator.members().job->calls->begin(communicator.name(), ++communicator.calls_,
                                                     signature.operation, signature.caller,
                                                     signature.unsettled_passes,
                                                     /*blocks=*/!signature.is_queued);
  communicator.counters()->calls.fetch_add(1, std::memory_order_relaxed);
  communicator.counters()->bytes.fetch_add(bytes, std::memory_order_relaxed);
}

Communicator::CallRecorder::~CallRecorder() {
  if (log_id_ == 0) return;
  if (!communicator_.detector_->failed()) communicator_.members().job->calls->end(log_id_, failed);
  if (!failed && passes_to_settle_ > 0) communicator_.settle(passes_to_settle_);
  const auto waited = communicator_.options_.host->waited();
  if (waited != communicator_.counted_wait_) {
    communicator_.counters()->waited +=
        (waited - std::exchange(communicator_.counted_wait_, waited)).count();
  }
}

int64_t Communicator::next_number(const std::string& kind) {
  const std::lock_guard lock(numbers_mutex_);
  return ++numbers_[kind];
}

int64_t Communicator::unsettled(int64_t failed_passes) const {
  return std::max<int64_t>(
      0, failed_passes - std::max(settled_failures_.load(), settled_backward_passes()));
}

void Communicator::settle(int64_t failed_passes) {
  settled_failures_ = failed_passes;
  const bool spans_the_job = joins_copies() || members().size() == members().job->size;
  if (spans_the_job && !members().is_independent) settle_backward_passes(failed_passes);
}

// Copies of the model compare their counts when they average gradients. The ranks of one copy have
// no such moment, so they do it in each call of a layer. The program's own calls stay free, since
// it may use one to agree on skipping the step.
bool Communicator::compares_failures(const CallSignature& signature) const {
  return !joins_copies() && !members().is_independent && !signature.caller.empty();
}

void Communicator::note_failures(CallSignature& signature, int64_t failed_passes) const {
  signature.unsettled_passes = unsettled(failed_passes);
  // Once a rank has begun another pass, its call may be paired with the same call of the others'
  // previous step. That proves nothing, unless the counts are compared.
  const bool has_gone_on = signature.unsettled_passes > (latest_backward_pass_failed() ? 1 : 0);
  if (!has_gone_on || compares_failures(signature)) signature.passes_to_settle = failed_passes;
}

Fingerprint Communicator::fingerprint_after_failures(const CallSignature& signature) const {
  if (!compares_failures(signature)) return signature.fingerprint();
  CallSignature counted = signature;
  counted.contents += concat(" after ", signature.unsettled_passes, " failed passes");
  return counted.fingerprint();
}

std::string Communicator::fail_out_of_step(const std::vector<int64_t>& counts) {
  const int64_t fewest = *std::min_element(counts.begin(), counts.end());
  std::vector<int> ahead;
  for (size_t rank = 0; rank < counts.size(); ++rank) {
    if (counts[rank] > fewest) ahead.push_back(members().ranks[rank]);
  }
  std::string text =
      concat("backward() threw on ", name_ranks(ahead), " but not on all of '", name(),
             "', so the ranks are now in different training steps, and the job cannot go on. To "
             "skip a step, have all ranks skip it.");
  detector_->fail(text);
  return text;
}

void Communicator::fail_call(std::string_view operation, const std::string& problem) {
  run(operation, 0, [&](CallContext&) { throw InvalidArgument(problem); });
  __builtin_unreachable();
}

Work::OnBlock Communicator::blocking_logger() const {
  if (detector_ == nullptr) return nullptr;
  return [log = std::weak_ptr(members().job->calls), group = name()](bool blocks) {
    if (const auto calls = log.lock()) calls->set_blocking(group, blocks);
  };
}

void Communicator::finish_queued() {
  if (!queue_.drains_within(kPollInterval)) {
    const Work::OnBlock on_block = blocking_logger();
    while (!queue_.drains_within(kPollInterval)) on_block(true);
  }
  if (!side_stream_has_work_) return;
  order_streams(*side_stream_, current_stream(side_stream_->device()));
  side_stream_has_work_ = false;
}

std::shared_ptr<Work> Communicator::start(std::string_view operation, const at::Tensor& input,
                                          std::function<Work::Tensors(CallContext&)> body,
                                          int64_t bytes) {
  const InUseGuard in_use(*this, operation);
  const bool alone = members().size() == 1;
  // Without a tensor (scatter's other ranks), the result may still be on the group's GPU.
  const c10::Device call_device = input.defined() ? input.device() : device();
  const bool on_gpu = call_device.is_cuda() && !alone;
  if (on_gpu && (!side_stream_ || side_stream_->device() != call_device)) {
    finish_queued();
    side_stream_ =
        c10::impl::VirtualGuardImpl(call_device.type()).getStreamFromGlobalPool(call_device);
  }
  std::optional<c10::Stream> stream = on_gpu ? side_stream_ : std::nullopt;
  // A group of one only copies, on the current stream. But `wait()` may come on another one.
  if (call_device.is_cuda() && alone) stream = current_stream(call_device);
  auto work = std::make_shared<Work>(input, stream,
                                     on_gpu && options_.nccl ? detector_->first_failure() : nullptr,
                                     blocking_logger());
  CallSignature signature = signature_for(operation);
  signature.passes_to_settle = 0;  // it ends at another point of the program on each rank
  // NCCL needs its kernels launched in one order across all groups, so this thread launches them.
  const bool runs_here = alone || (on_gpu && options_.nccl);
  signature.is_queued = !runs_here;
  auto run = [this, work, body = std::move(body), bytes = bytes + value_bytes(input),
              signature = std::move(signature)] {
    work->run([&] { return execute(signature, bytes, body); });
  };

  if (runs_here) {
    queue_.drain();
    run();
  } else {
    queue_.push([run = std::move(run), state = at::ThreadLocalState()] {
      const at::ThreadLocalStateGuard guard(state);
      run();
    });
  }
  if (on_gpu) side_stream_has_work_ = true;
  return work;
}

Transport& CallContext::transport_for(const at::Tensor& x) const {
  if (x.is_cpu() || size() == 1) return host();
  if (!communicator.options_.nccl) return *communicator.staged_;
  require(x.device() == communicator.device(), "the tensor is on ", x.device(),
          ", but this rank's device is ", communicator.device(), "; move it to groups.device()");
  return *communicator.options_.nccl;
}

void Communicator::rethrow_as_public_error(CallContext& call) {
  CallSignature& signature = call.signature;
  const std::string prefix = error_prefix(signature.operation, signature.caller);
  try {
    try {
      try {
        throw;
      } catch (const InvalidArgument& invalid) {
        signature.invalid_argument = invalid.what();
        if (options_.check_calls) options_.host->checked_barrier(signature.fingerprint());
      }
    } catch (const CallMismatch&) {
      throw MismatchError(prefix + ": the ranks made different calls.\n" +
                          explain_mismatch(signature));
    }
  } catch (const MismatchError&) {
    throw;
  } catch (const PeerFailure& failure) {
    std::string text = prefix + ": " + failure.what();
    if (const auto* timeout = dynamic_cast<const Timeout*>(&failure)) {
      text += ".\n" + report_calls(members(), timeout->absent);
      if (signature.unsettled_passes > 0) {
        text += concat("\nbackward() threw on rank ", members().job->rank,
                       ", so others may still be waiting for it inside their backward pass.");
      }
    }
    detector_->fail(text);
    throw PeerError(text);
  } catch (const std::exception& error) {
    // Out of memory, for example. This rank may have stopped in mid-call, so the whole job fails.
    if (detector_ != nullptr) detector_->fail(prefix + ": " + first_line(error));
    throw;
  }
  throw Error(prefix + ": " + signature.invalid_argument);
}

std::string Communicator::explain_mismatch(const CallSignature& signature) {
  struct Report {
    int64_t failed_passes;
    std::array<char, 2040> call;
  };
  const int size = members().size();
  const at::Tensor mine = at::zeros({1, sizeof(Report)}, at::kByte);
  Report& own = *static_cast<Report*>(mine.data_ptr());
  own.failed_passes = members().is_independent ? 0 : unsettled(count_failed_backward_passes());
  signature.describe(device().type()).copy(own.call.data(), own.call.size() - 1);
  const at::Tensor all = at::empty({size, sizeof(Report)}, at::kByte);
  options_.host->all_gather(kUnchecked, mine, all, {0, std::vector<int64_t>(size, 1)});

  std::map<int, std::string> calls;
  std::vector<int64_t> counts;
  for (int rank = 0; rank < size; ++rank) {
    const Report& report = static_cast<const Report*>(all.data_ptr())[rank];
    calls[members().ranks[rank]] = concat(report.call.data(), "\n");
    counts.push_back(report.failed_passes);
  }
  // A program that caught this error too would go on to pair the calls of different steps.
  const bool in_step = std::ranges::count(counts, counts.front()) == size;
  const char* rule = signature.compared_as.empty()
                         ? "Every rank of a group must make the same calls in the same order."
                         : "Each send needs a recv on the other rank. To swap tensors, call "
                           "send_recv on both.";
  return list_by_rank(calls, ": ") + (in_step ? rule : fail_out_of_step(counts));
}

}  // namespace shardwise::detail
