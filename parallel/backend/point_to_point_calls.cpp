#include "parallel/backend/point_to_point_calls.h"

#include <c10/core/InferenceMode.h>

#include <list>

#include "parallel/backend/collective_calls.h"
#include "parallel/collectives/call_steps.h"
#include "transport/call_report.h"
#include "transport/liveness/block_sigpipe.h"
#include "transport/liveness/blocking_worker.h"

namespace shardwise::detail {

/// What the transfers need, which may outlive their group.
struct PointToPointCalls::Shared {
  std::string name;
  Members members;
  std::shared_ptr<GlooConnection> gloo;
  ErrorHook on_error = nullptr;
  std::atomic<uint64_t> calls = 0;
  std::mutex mutex;
  std::list<BlockingWorker> idle_workers;

  /// As `BlockingWorker::run`, on a worker that no other thread is using.
  void run_blocking(std::function<void()> task, const std::function<void()>& poll) {
    std::list<BlockingWorker> own;
    {
      const std::lock_guard lock(mutex);
      if (!idle_workers.empty()) own.splice(own.end(), idle_workers, idle_workers.begin());
    }
    if (own.empty()) own.emplace_back();
    own.front().run(std::move(task), poll);
    const std::lock_guard lock(mutex);
    idle_workers.splice(idle_workers.end(), own);
  }
};

/// Gloo moves the bytes by itself, but tells of their arrival only a thread that blocks for it. So
/// the first to ask for the outcome watches the transfer, or starts a thread that does.
class PointToPointCalls::Transfer final : public BackendWork {
 public:
  Transfer(std::shared_ptr<Shared> shared, c10d::OpType type, const at::Tensor& x, int peer,
           std::chrono::milliseconds timeout)
      : BackendWork(shared->members.rank, type, {x}, shared->on_error),
        shared_(std::move(shared)),
        tensor_(x),
        peer_(peer),
        timeout_(timeout) {}

  void start(int tag) {
    reporting_failures([&] {
      detector().check();
      const c10::InferenceMode mode(tensor_.is_inference());
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      buffer_ = {dense(tensor_)};
      const BlockSigpipe for_the_socket;
      c10d::Backend& gloo = *shared_->gloo->backend();
      transfer_ = is_send()             ? gloo.send(buffer_, peer_, tag)
                  : peer_ == kAnySource ? gloo.recvAnysource(buffer_, tag)
                                        : gloo.recv(buffer_, peer_, tag);
    });
  }

  int sourceRank() const override { return source_; }
  bool isCompleted() override {
    watch_in_background();
    return BackendWork::isCompleted();
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    watch_in_background();
    return BackendWork::getFuture();
  }

 private:
  bool is_send() const { return opType_ == c10d::OpType::SEND; }
  const char* operation() const { return is_send() ? "send" : "recv"; }
  FailureDetector& detector() const { return *shared_->members.job->detector; }
  /// The world ranks that this transfer may be waiting for.
  std::vector<int> peers() const {
    const Members& members = shared_->members;
    if (peer_ != kAnySource) return {members.ranks[peer_]};
    std::vector<int> others = members.ranks;
    others.erase(others.begin() + members.rank);
    return others;
  }
  std::string direction() const {
    return peer_ == kAnySource ? "from any rank"
                               : concat(is_send() ? "to " : "from ", name_ranks(peers()));
  }

  void make_progress(std::chrono::milliseconds timeout) override {
    if (!is_watched_.exchange(true)) watch(timeout == kNoTimeout ? timeout_ : timeout);
  }
  void watch_in_background() {
    if (is_watched_.exchange(true)) return;
    std::thread([self = c10::intrusive_ptr<Transfer>::reclaim_copy(this)] {
      self->watch(self->timeout_);
    }).detach();
  }

  void watch(std::chrono::milliseconds timeout) {
    std::exception_ptr error;
    try {
      reporting_failures([&] { await_transfer(in_seconds(timeout)); });
      const c10::InferenceMode mode(tensor_.is_inference());
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      if (!is_send() && !buffer_[0].is_same(tensor_)) tensor_.copy_(buffer_[0]);
      if (!is_send()) source_ = transfer_->sourceRank();
    } catch (...) {
      error = std::current_exception();
    }
    // Peers learn that this rank has left from its sockets, which a kept work must not hold open.
    transfer_.reset();
    shared_.reset();
    complete(error);
  }

  void await_transfer(double seconds) {
    CallLog& log = *shared_->members.job->calls;
    const uint64_t entry = log.begin(shared_->name + ", point to point", ++shared_->calls,
                                     operation(), "a transfer " + direction(), 0, /*blocks=*/false);
    Watchdog watchdog(detector());
    const Deadline deadline(seconds);
    shared_->run_blocking([transfer = transfer_] { transfer->wait(); },
                          [&] {
                            // A peer may exit once it has done its part, and Gloo notices a lost
                            // one. But a receive from any rank would wait on even after the last
                            // has gone.
                            const auto has_gone = [&](int rank) {
                              return detector().find_failure({&rank, 1}).has_value();
                            };
                            const bool is_alone =
                                peer_ == kAnySource && std::ranges::all_of(peers(), has_gone);
                            watchdog.check(is_alone ? peers() : std::vector<int>());
                            if (deadline.passed()) throw detector().timeout(peers(), seconds);
                          });
    log.end(entry, /*failed=*/false);
  }

  /// Any failure of `step` fails the group, and becomes a `PeerError`.
  template <typename Step>
  void reporting_failures(const Step& step) const {
    std::string cause;
    try {
      return step();
    } catch (const Timeout& timeout) {
      cause = concat(timeout.what(), ".\n", report_calls(shared_->members, timeout.absent));
    } catch (const PeerFailure& failure) {
      cause = failure.what();
    } catch (const std::exception& error) {
      std::this_thread::sleep_for(kPollInterval);  // a process closes its files one by one
      cause = detector().find_failure(peers()).value_or(concat(
          "lost the connection to a rank that died or left early (", first_line(error), ")"));
    }
    const std::string text = concat(operation(), " ", direction(), " on group '", shared_->name,
                                    "' (rank ", shared_->members.job->rank, "): ", cause);
    detector().fail(text);
    throw PeerError(text);
  }

  std::shared_ptr<Shared> shared_;
  at::Tensor tensor_;
  std::vector<at::Tensor> buffer_;  // `tensor_`, or a contiguous copy
  int peer_;
  std::chrono::milliseconds timeout_;
  c10::intrusive_ptr<c10d::Work> transfer_;
  int source_ = -1;
  std::atomic<bool> is_watched_ = false;
};

PointToPointCalls::PointToPointCalls(const GroupConnections& group, ErrorHook on_error)
    : shared_(make_process_owned<Shared>()) {
  shared_->name = group.communicator->name();
  shared_->members = group.communicator->members();
  shared_->gloo = group.gloo;
  shared_->on_error = on_error;
}

c10::intrusive_ptr<c10d::Work> PointToPointCalls::start(c10d::OpType type,
                                                        const std::vector<at::Tensor>& tensors,
                                                        int peer, int tag,
                                                        std::chrono::milliseconds timeout) const {
  const Members& members = shared_->members;
  try {
    require(tensors.size() == 1, "give one tensor, not ", tensors.size());
    check_cpu_tensor(tensors[0]);
    require(tag >= 0, "the tag is ", tag, "; give 0 or more");
    require(type == c10d::OpType::RECVANYSOURCE
                ? members.size() > 1
                : peer >= 0 && peer < members.size() && peer != members.rank,
            "give the rank of another member of this group of ", members.size());
  } catch (const InvalidArgument& invalid) {
    throw Error(concat(type == c10d::OpType::SEND ? "send" : "recv", " on group '", shared_->name,
                       "': ", invalid.what()));
  }
  auto transfer = c10::make_intrusive<Transfer>(shared_, type, tensors[0], peer, timeout);
  transfer->start(tag);
  return transfer;
}

}  // namespace shardwise::detail
