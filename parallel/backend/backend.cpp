// Maps c10d's methods to calls. It overrides the names that LibTorch 2.10 has; later releases
// forward their new names to those.

#include "parallel/backend/backend.h"

#include <ATen/ThreadLocalState.h>
#include <c10/core/InferenceMode.h>

#include "parallel/backend/collective_calls.h"
#include "parallel/backend/point_to_point_calls.h"
#include "shardwise/parallel/c10d_backend.h"
#include "util/require.h"

namespace shardwise {
namespace detail {
namespace {

using c10d::OpType;
using TensorLists = std::vector<Tensors>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

template <typename Item>
const Item& the_only(const std::vector<Item>& items) {
  require(items.size() == 1, "give one tensor or list for this rank, not ", items.size());
  return items[0];
}

Tensors flattened(const TensorLists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

/// Calls `body(i)` for each of a coalesced call's tensors.
template <typename Body>
void for_each_part(CollectiveCall& call, size_t outputs, size_t inputs, const Body& body) {
  require(outputs == inputs, "there are ", outputs, " outputs for ", inputs, " inputs");
  if (inputs == 0) call.barrier();
  for (size_t part = 0; part < inputs; ++part) {
    call.begin_part(part, inputs);
    body(part);
  }
}

/// A collective that owns all that it needs, so that any thread can run it later.
struct PreparedCall {
  std::shared_ptr<GroupConnections> group;
  const char* operation;
  std::chrono::milliseconds timeout;
  std::function<void(CollectiveCall&)> body;
  int64_t bytes = 0;
  bool is_inference = false;

  void operator()() const {
    // Like Gloo, it writes into any tensor, and autograd does not see that.
    const c10::InferenceMode mode(is_inference);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto& job = group->communicator->members().job;
    if (job) job->detector->set_timeout(in_seconds(timeout));
    group->communicator->run(operation, bytes, [&](CallContext& context) {
      // A rank that gave up this call has left its part behind, which would complete it here.
      if (const auto failure = job ? job->detector->find_failure({}) : std::nullopt)
        throw PeerFailure(*failure);
      CollectiveCall call(context, group->gloo.get());
      body(call);
    });
  }
};

class ShardwiseBackend final : public c10d::Backend {
 public:
  explicit ShardwiseBackend(const BackendSetup& setup)
      : Backend(setup.rank, setup.size),
        on_error_(setup.on_error),
        is_handling_exception_(setup.is_handling_exception),
        timeout_(setup.timeout),
        group_(connect_process_group(setup)),
        transfers_(std::make_shared<PointToPointCalls>(*group_, on_error_)) {}

  ~ShardwiseBackend() override {
    if (std::uncaught_exceptions() > 0) abandon_pending_calls();
    close();
  }

  const std::string getBackendName() const override { return "shardwise"; }
  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(getBackendName(), timeout_.load());
  }
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
  void setSequenceNumberForGroup() override {}  // it starts at 0 on all ranks
  uint64_t getSequenceNumberForGroup() override { return calls_; }

  void waitForPendingWorks() override {
    if (!owner_.is_inherited()) scheduler_->drain();
  }
  void shutdown() override {
    if (is_handling_exception_ != nullptr && is_handling_exception_()) abandon_pending_calls();
    close();
  }
  void abort() override {
    if (const auto job = job_if_open())
      job->detector->fail(concat("rank ", job->rank, " called abort()"));
  }
  void abandon_pending_calls() {
    if (const auto job = job_if_open(); job && !scheduler_->is_idle())
      job->detector->fail(threw_exception(job->rank));
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return add("barrier", OpType::BARRIER, options, {}, [](auto& call) { call.barrier(); });
  }
  /// Every timeout names the absent ranks, so this is an ordinary barrier.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    add("monitored_barrier", OpType::BARRIER, options, {}, [](auto& call) {
      call.barrier();
    })->wait();
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return add("broadcast", OpType::BROADCAST, options, tensors, [=](auto& call) mutable {
      if (tensors.size() == 1) return call.broadcast(tensors[0], options.rootRank);
      call.on_gloo(concat(tensors.size(), " tensors, root ", options.rootRank), tensors,
                   [=](Backend& gloo) mutable { return gloo.broadcast(tensors, options); });
    });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return add("all_reduce", OpType::ALLREDUCE, options, tensors, [=](auto& call) mutable {
      const bool is_sparse = !tensors.empty() && tensors[0].is_sparse();
      if (tensors.size() == 1 && !is_sparse) return call.all_reduce(tensors[0], options.reduceOp);
      require(!is_sparse || options.reduceOp.op_ == c10d::ReduceOp::SUM,
              "sparse tensors can only be summed");
      call.on_gloo(is_sparse ? "sparse" : concat(tensors.size(), " tensors"), tensors,
                   [=](Backend& gloo) mutable { return gloo.allreduce(tensors, options); });
    });
  }
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return add("all_reduce", OpType::ALLREDUCE_COALESCED, options, tensors, [=](auto& call) {
      for_each_part(call, tensors.size(), tensors.size(),
                    [&](size_t i) { call.all_reduce(tensors[i], options.reduceOp); });
    });
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return add("reduce", OpType::REDUCE, options, tensors, [=](auto& call) {
      call.reduce(the_only(tensors), options.rootRank, options.reduceOp);
    });
  }

  WorkPtr allgather(TensorLists& out, Tensors& in, const c10d::AllgatherOptions& options) override {
    return add("all_gather", OpType::ALLGATHER, options, flattened(out), [=](auto& call) mutable {
      if (in.size() == 1) return call.all_gather(the_only(out), in[0]);
      call.on_gloo(concat(in.size(), " tensors"), in,
                   [=](Backend& gloo) mutable { return gloo.allgather(out, in, options); });
    });
  }
  /// `out[r][i]` gets rank r's `in[i]`.
  WorkPtr allgather_coalesced(TensorLists& out, Tensors& in,
                              const c10d::AllgatherOptions& options) override {
    return add("all_gather", OpType::ALLGATHER_COALESCED, options, flattened(out), [=](auto& call) {
      for (const Tensors& list : out)
        require(list.size() == in.size(), "give each rank one output for each input");
      for_each_part(call, in.size(), in.size(), [&](size_t i) {
        Tensors parts;
        for (const Tensors& list : out) parts.push_back(list[i]);
        call.all_gather(parts, in[i]);
      });
    });
  }
  WorkPtr _allgather_base(at::Tensor& out, at::Tensor& in,
                          const c10d::AllgatherOptions& options) override {
    return add("all_gather_into_tensor", OpType::_ALLGATHER_BASE, options, {out},
               [=](auto& call) { call.all_gather_flat(out, in); });
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& out, Tensors& in,
                                          const c10d::AllgatherOptions& options) override {
    return add("all_gather_into_tensor", OpType::COALESCED, options, out, [=](auto& call) {
      for_each_part(call, out.size(), in.size(),
                    [&](size_t i) { call.all_gather_flat(out[i], in[i]); });
    });
  }

  WorkPtr gather(TensorLists& out, Tensors& in, const c10d::GatherOptions& options) override {
    return add("gather", OpType::GATHER, options, flattened(out),
               [=](auto& call) { call.gather(flattened(out), the_only(in), options.rootRank); });
  }
  WorkPtr scatter(Tensors& out, TensorLists& in, const c10d::ScatterOptions& options) override {
    return add("scatter", OpType::SCATTER, options, out,
               [=](auto& call) { call.scatter(the_only(out), flattened(in), options.rootRank); });
  }

  WorkPtr reduce_scatter(Tensors& out, TensorLists& in,
                         const c10d::ReduceScatterOptions& options) override {
    return add("reduce_scatter", OpType::REDUCE_SCATTER, options, out, [=](auto& call) {
      for_each_part(call, out.size(), in.size(),
                    [&](size_t i) { call.reduce_scatter(out[i], in[i], options.reduceOp); });
    });
  }
  WorkPtr _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                               const c10d::ReduceScatterOptions& options) override {
    return add("reduce_scatter_tensor", OpType::_REDUCE_SCATTER_BASE, options, {out},
               [=](auto& call) { call.reduce_scatter_flat(out, in, options.reduceOp); });
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& out, Tensors& in,
                                          const c10d::ReduceScatterOptions& options) override {
    return add("reduce_scatter_tensor", OpType::COALESCED, options, out, [=](auto& call) {
      for_each_part(call, out.size(), in.size(),
                    [&](size_t i) { call.reduce_scatter_flat(out[i], in[i], options.reduceOp); });
    });
  }

  WorkPtr alltoall(Tensors& out, Tensors& in, const c10d::AllToAllOptions& options) override {
    return add("all_to_all", OpType::ALLTOALL, options, out,
               [=](auto& call) { call.all_to_all(out, in); });
  }
  WorkPtr alltoall_base(at::Tensor& out, at::Tensor& in, std::vector<int64_t>& out_split,
                        std::vector<int64_t>& in_split,
                        const c10d::AllToAllOptions& options) override {
    return add("all_to_all_single", OpType::ALLTOALL_BASE, options, {out},
               [=](auto& call) { call.all_to_all_flat(out, in, out_split, in_split); });
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    return open(transfers_, "send")->start(OpType::SEND, tensors, peer, tag, timeout_);
  }
  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    return open(transfers_, "recv")->start(OpType::RECV, tensors, peer, tag, timeout_);
  }
  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return open(transfers_, "recv")
        ->start(OpType::RECVANYSOURCE, tensors, PointToPointCalls::kAnySource, tag, timeout_);
  }

 private:
  void close() {
    if (owner_.is_inherited()) return;
    scheduler_->close();
    std::unique_lock lock(mutex_);
    const auto last_group = std::move(group_);
    const auto last_transfers = std::move(transfers_);
    lock.unlock();
  }

  /// A copy of one of the members that `close` clears.
  template <typename Member>
  Member open(const Member& member, const char* operation) {
    if (owner_.is_inherited()) {
      throw Error(concat(operation, ": this process is a forked child of the rank; only the ",
                         "process that made a process group may use it"));
    }
    const std::lock_guard lock(mutex_);
    if (!member) throw Error(concat(operation, ": the process group has been destroyed"));
    return member;
  }

  std::shared_ptr<Job> job_if_open() {
    if (owner_.is_inherited()) return nullptr;
    const std::lock_guard lock(mutex_);
    return group_ ? group_->communicator->members().job : nullptr;
  }

  /// Adds `body(CollectiveCall&)` to the group's calls, and waits for it unless it is async.
  template <typename CallOptions, typename Body>
  WorkPtr add(const char* operation, OpType type, const CallOptions& options,
              const Tensors& outputs, Body body) {
    const auto timeout = options.timeout == c10d::kUnsetTimeout ? timeout_.load() : options.timeout;
    return add(operation, type, timeout, options.asyncOp, outputs, std::move(body));
  }

  WorkPtr add(const char* operation, OpType type, std::chrono::milliseconds timeout, bool is_async,
              const Tensors& outputs, std::function<void(CollectiveCall&)> body) {
    PreparedCall call{open(group_, operation), operation, timeout, std::move(body)};
    for (const at::Tensor& output : outputs) {
      call.bytes += value_bytes(output);
      call.is_inference |= output.defined() && output.is_inference();
    }
    ++calls_;
    auto work = c10::make_intrusive<CollectiveWork>(rank_, type, outputs, on_error_, scheduler_);
    // Handing the thread's state to a queued call takes as long as a small call itself.
    if (is_async || !work->run_if_idle(call)) {
      auto queued = [call = std::move(call), state = at::ThreadLocalState()] {
        const at::ThreadLocalStateGuard callers_state(state);
        call();
      };
      work->start(std::move(queued), is_async);
    }
    if (!is_async) work->wait();
    return work;
  }

  OwningProcess owner_;
  ErrorHook on_error_;
  bool (*is_handling_exception_)();
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<uint64_t> calls_ = 0;
  std::shared_ptr<CallScheduler> scheduler_ = make_process_owned<CallScheduler>();
  std::mutex mutex_;  // for the next two
  std::shared_ptr<GroupConnections> group_;
  std::shared_ptr<PointToPointCalls> transfers_;
};

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_backend(const BackendSetup& setup) try {
  return c10::make_intrusive<ShardwiseBackend>(setup);
} catch (...) {
  if (setup.on_error != nullptr) setup.on_error();
  throw;
}

void abandon_pending_calls(c10d::Backend& backend) {
  static_cast<ShardwiseBackend&>(backend).abandon_pending_calls();
}

}  // namespace detail

c10::intrusive_ptr<c10d::Backend> make_c10d_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    int rank, int size,
                                                    std::chrono::milliseconds timeout) {
  return detail::make_backend({store, rank, size, timeout});
}

}  // namespace shardwise
