#pragma once

#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "parallel/groups/backward_passes.h"
#include "parallel/groups/call_queue.h"
#include "parallel/groups/call_signature.h"
#include "parallel/groups/trace_span.h"
#include "parallel/groups/work.h"
#include "transport/job.h"
#include "transport/transport.h"

namespace shardwise::detail {

class Communicator;
class CommunicatorFactory;

/// One collective call in progress. Its body fills in `signature`, and then uses a transport.
struct CallContext {
  Communicator& communicator;
  CallSignature signature;

  int rank() const;
  int size() const;
  /// The hash of `signature` as it is now, or `kUnchecked` if the layout turns checking off. Call
  /// it once for each comparison.
  Fingerprint fingerprint() const;
  Transport& host() const;
  Transport& transport_for(const at::Tensor& x) const;
};

/// A group's counters. Its duplicates (see `duplicate_group`) add to the same ones.
struct Counters {
  std::atomic<int64_t> calls = 0;
  std::atomic<int64_t> bytes = 0;
  std::atomic<Clock::rep> waited = 0;
  std::atomic<int64_t> comparisons = 0;  // of signatures, for each of which the hosts meet
};

/// The implementation of a `Group`. It owns the transports, keeps the calls in order, and turns
/// failures into the public errors.
class Communicator {
 public:
  struct Options {
    std::string name;
    Members members;  // without a job for a group of one
    c10::Device device = c10::kCPU;
    bool check_calls = true;
    bool overlap = false;
    bool reduce_in_float32 = false;
    std::unique_ptr<Transport> host = {};
    std::unique_ptr<Transport> nccl = {};                     // may use `host`; null without NCCL
    int copies = 1;                                           // of the model, among the members
    std::shared_ptr<const CommunicatorFactory> factory = {};  // null for a group of one
    std::shared_ptr<Counters> counters = std::make_shared<Counters>();
  };
  /// A group of one, whose only member is the world rank `rank`.
  static std::shared_ptr<Communicator> single_rank(const std::string& name, int rank,
                                                   c10::Device device);

  explicit Communicator(Options options);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  const std::string& name() const { return options_.name; }
  const Members& members() const { return options_.members; }
  c10::Device device() const { return options_.device; }
  /// Whether to overlap communication with computation. On shm that gains nothing, because the
  /// sender's own core does the copying.
  bool overlaps() const { return options_.overlap; }
  /// False in a group of one, which sums nothing.
  bool reduces_in_float32() const { return options_.reduce_in_float32; }
  int copies() const { return options_.copies; }
  const CommunicatorFactory& factory() const { return *options_.factory; }
  const std::shared_ptr<Counters>& counters() const { return options_.counters; }
  /// A counter for each `kind`, which starts at 1. Safe from any thread.
  int64_t next_number(const std::string& kind);
  std::string backend() const { return (options_.nccl ? options_.nccl : options_.host)->name(); }

  bool shares_memory() const { return options_.host->shares_memory(); }
  /// Whether a call on a GPU's tensor returns only once all members have made it, even from
  /// `start`.
  bool uses_nccl() const { return options_.nccl != nullptr; }

  /// The communicator of two or more of the members, this rank among them, by their rising ranks in
  /// this group. It is made on first use, and waits for nobody. Each `purpose` has its own order of
  /// calls. Safe from any thread.
  std::shared_ptr<Communicator> subgroup(const std::vector<int>& ranks, const std::string& purpose);

  /// How errors begin: "all_reduce on group 'tensor' (rank 1)".
  std::string error_prefix(std::string_view operation, const std::string& caller) const;

  /// Runs `body(CallContext&)` now, after any queued calls. `bytes` is the size of its input.
  template <typename Body>
  auto run(std::string_view operation, int64_t bytes, Body&& body) {
    const InUseGuard in_use(*this, operation);
    finish_queued();
    return execute(signature_for(operation), bytes, body);
  }

  /// How many of `failed_passes` threw since this rank was last known to be in step with the group.
  int64_t unsettled(int64_t failed_passes) const;
  /// Records that this rank was in step with the group after `failed_passes` had thrown.
  void settle(int64_t failed_passes);
  /// Ends the job, because the ranks are in different training steps. `counts` has each member's
  /// `unsettled`. Returns the explanation.
  std::string fail_out_of_step(const std::vector<int64_t>& counts);

  /// Throws for a call whose arguments are invalid. Ranks that are waiting in the call throw too.
  [[noreturn]] void fail_call(std::string_view operation, const std::string& problem);

  /// Queues `body`, which reads `input`. It runs later, so it must capture everything by value.
  /// `bytes` is the size of any other input.
  std::shared_ptr<Work> start(std::string_view operation, const at::Tensor& input,
                              std::function<Work::Tensors(CallContext&)> body, int64_t bytes = 0);

 private:
  friend struct CallContext;

  /// Marks the communicator as in use, and throws if another thread is already using it, or if the
  /// caller is a forked child.
  class InUseGuard {
   public:
    InUseGuard(Communicator& communicator, std::string_view operation);
    InUseGuard(const InUseGuard&) = delete;
    InUseGuard& operator=(const InUseGuard&) = delete;
    ~InUseGuard() { communicator_.in_use_.store(false, std::memory_order_release); }

   private:
    Communicator& communicator_;
  };

  /// Records a call in the rank's call log, the group's counters and the profiler's trace.
  class CallRecorder {
   public:
    CallRecorder(Communicator& communicator, const CallSignature& signature, int64_t bytes);
    CallRecorder(const CallRecorder&) = delete;
    CallRecorder& operator=(const CallRecorder&) = delete;
    ~CallRecorder();

    bool failed = false;

   private:
    Communicator& communicator_;
    TraceSpan span_;
    int64_t passes_to_settle_;
    uint64_t log_id_ = 0;  // 0 if the call is not logged, as in a group of one
  };

  template <typename Body>
  auto execute(CallSignature signature, int64_t bytes, Body& body) {
    CallRecorder recorder(*this, signature, bytes);
    const c10::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    CallContext call{*this, std::move(signature)};
    try {
      if (detector_ != nullptr) detector_->check();
      return body(call);
    } catch (...) {
      recorder.failed = true;
      rethrow_as_public_error(call);
    }
  }

  CallSignature signature_for(std::string_view operation) const {
    CallSignature signature{.operation = operation, .caller = CallScope::current()};
    if (const int64_t failed = failed_backward_passes()) note_failures(signature, failed);
    return signature;
  }
  /// Whether this is a manager's own group, and spans the copies of the model.
  bool joins_copies() const { return copies() > 1 && !members().is_subgroup; }
  void note_failures(CallSignature& signature, int64_t failed_passes) const;
  /// Whether the ranks compare their counts of failed passes in this call.
  bool compares_failures(const CallSignature& signature) const;
  /// The fingerprint of a call by a rank on which a backward pass has thrown.
  Fingerprint fingerprint_after_failures(const CallSignature& signature) const;
  void refuse_forked_child(std::string_view operation) const;
  /// Tells the call log whether the program is waiting for this group's background calls.
  Work::OnBlock blocking_logger() const;
  void finish_queued();
  /// Rethrows the current exception as a public error. For an invalid argument or a mismatch, it
  /// first communicates with the other ranks, so that all of them throw.
  [[noreturn]] void rethrow_as_public_error(CallContext& call);
  std::string explain_mismatch(const CallSignature& signature);

  OwningProcess owner_;
  Options options_;
  FailureDetector* detector_;
  std::unique_ptr<Transport> staged_;
  std::atomic<bool> in_use_ = false;
  std::optional<c10::Stream> side_stream_;  // where background calls on a GPU run
  bool side_stream_has_work_ = false;
  uint64_t calls_ = 0;
  std::atomic<int64_t> settled_failures_ = failed_backward_passes();  // as of the last good call
  Clock::duration counted_wait_ = {};  // the transport's waiting time that is already counted
  std::mutex numbers_mutex_;
  std::map<std::string, int64_t> numbers_;
  std::mutex subgroups_mutex_;
  std::map<std::string, std::shared_ptr<Communicator>> subgroups_;
  CallQueue queue_;  // last, so that its calls end before the transports do
};

inline int CallContext::rank() const { return communicator.members().rank; }
inline int CallContext::size() const { return communicator.members().size(); }
inline Transport& CallContext::host() const { return *communicator.options_.host; }
inline Fingerprint CallContext::fingerprint() const {
  if (!communicator.options_.check_calls) return kUnchecked;
  communicator.counters()->comparisons.fetch_add(1, std::memory_order_relaxed);
  return signature.unsettled_passes == 0 ? signature.fingerprint()
                                         : communicator.fingerprint_after_failures(signature);
}

}  // namespace shardwise::detail
