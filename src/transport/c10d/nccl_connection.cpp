#include "transport/c10d/nccl_connection.h"

#include <ATen/cuda/CUDAContext.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "transport/liveness/blocking_worker.h"
#include "util/text.h"

namespace shardwise::detail {

/// One group's NCCL communicator. Worker tasks share ownership, since a task may be abandoned.
struct NcclCommunicator {
  explicit NcclCommunicator(std::vector<int> ranks) : ranks(std::move(ranks)) {}

  const std::vector<int> ranks;
  c10::intrusive_ptr<c10d::ProcessGroupNCCL> backend;

  std::mutex mutex;  // for what follows
  bool launching = false;
  c10::intrusive_ptr<c10d::Work> last_work;
  std::optional<Watchdog> watchdog;  // since the last launch

  bool is_idle() {
    const std::lock_guard lock(mutex);
    return !launching && (!last_work || last_work->isCompleted());
  }

  /// Throws if the work in flight cannot finish.
  void check() {
    if (backend->getError() != c10d::ErrorType::SUCCESS) {
      throw PeerFailure("NCCL failed or timed out; NCCL_DEBUG=WARN shows why");
    }
    if (is_idle()) return;
    const std::lock_guard lock(mutex);
    watchdog->check(ranks);
  }
};

namespace {

/// ProcessGroupNCCL and NCCL take these settings from the environment and nowhere else.
void prepare_environment(const Members& world, bool share_gpus) {
  // By default, and under torchrun, a failure makes a background thread end the process.
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2", 1);  // abort the communicator, and no more
  setenv("TORCH_NCCL_ENABLE_MONITORING", "0", 0);
  setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0", 0);
  setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", 0);
  setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0", 0);  // or it sleeps a minute after a failure
  const auto& registry = world.job->registry;
  const bool one_host = registry && registry->share_loopback(world.ranks);
  if (one_host) setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  if (!share_gpus) return;
  // NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
  setenv("NCCL_HOSTID", concat("shardwise-rank-", world.job->rank).c_str(), 0);
  setenv("NCCL_NVLS_ENABLE", "0", 0);
  if (one_host) setenv("NCCL_IB_DISABLE", "1", 0);
}

}  // namespace

class NcclCommunicators {
 public:
  NcclCommunicators(std::shared_ptr<Job> job, c10::Device device)
      : job_(std::move(job)), device_(device), monitor_(&NcclCommunicators::monitor, this) {}
  NcclCommunicators(const NcclCommunicators&) = delete;
  NcclCommunicators& operator=(const NcclCommunicators&) = delete;

  /// Every rank shuts its communicators down in key order, regardless of the order in which its
  /// groups were destroyed.
  ~NcclCommunicators() {
    if (std::uncaught_exceptions() > 0) job_->detector->fail(threw_exception(job_->rank));
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    closed_.notify_all();
    monitor_.join();
    while (!communicators_.empty() && !job_->detector->failed()) {
      // Remove it from the map first: if its shutdown hangs, it holds a lock that `abort` needs.
      const auto entry = communicators_.extract(communicators_.begin());
      try {
        run_blocking({}, [communicator = entry.mapped()] { communicator->backend->shutdown(); });
      } catch (const PeerFailure& failure) {
        job_->detector->fail(concat("shutting down ", entry.key(), ": ", failure.what()));
      }
    }
    abort_all();
  }

  std::shared_ptr<NcclCommunicator> connect(const Members& members) {
    auto communicator = std::make_shared<NcclCommunicator>(members.ranks);
    run_blocking(members.ranks, [communicator, store = job_->store, key = members.key,
                                 rank = members.rank, size = members.size(), device = device_,
                                 timeout = Deadline(job_->detector->timeout_seconds()).left()] {
      auto options = c10d::ProcessGroupNCCL::Options::create();
      options->timeout = timeout;
      options->group_name = key;
      communicator->backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(
          c10::make_intrusive<c10d::PrefixStore>(key + "/nccl", store->clone()), rank, size,
          options);
      communicator->backend->setBoundDeviceId(device);
      communicator->backend->eagerConnectSingleDevice(device);
    });
    const std::lock_guard lock(mutex_);
    communicators_[members.key] = communicator;
    return communicator;
  }

 private:
  void run_blocking(std::span<const int> awaited, const std::function<void()>& task) const {
    const FailureDetector& detector = *job_->detector;
    Watchdog watchdog(detector);
    try {
      BlockingWorker().run(
          [task, device = device_] {
            const c10::DeviceGuard guard(device);
            task();
          },
          [&] {
            watchdog.check(awaited);
            if (watchdog.deadline().passed()) throw detector.timeout({});
          });
    } catch (const std::exception& error) {
      throw PeerFailure("NCCL: " + first_line(error));
    }
  }

  // An NCCL kernel that waits for a dead peer spins forever, and the host hangs when it next
  // synchronizes. Only aborting the communicator from another thread ends that, so this thread
  // polls for failures. After `closing_` is set, it keeps polling until no work is in flight.
  void monitor() {
    std::unique_lock lock(mutex_);
    try {
      for (bool busy = true; busy || !closing_;) {
        closed_.wait_for(lock, kPollInterval);
        busy = false;
        for (const auto& entry : communicators_) {
          const c10::DeviceGuard guard(device_);
          entry.second->check();
          busy |= !entry.second->is_idle();
        }
      }
    } catch (const std::exception& error) {
      const std::string cause = concat("NCCL (rank ", job_->rank, "): ", first_line(error));
      job_->detector->fail(cause);
      // There may be no later call to throw from.
      TORCH_WARN(cause, ". The results of the latest collectives are not valid.");
      abort_all();
    }
  }

  // The aborts run concurrently, since one communicator's abort may wait for another's kernel.
  void abort_all() {
    std::vector<std::jthread> aborts;
    for (const auto& entry : std::exchange(communicators_, {})) {
      aborts.emplace_back([communicator = entry.second, device = device_] {
        try {
          const c10::DeviceGuard guard(device);
          communicator->backend->abort();
        } catch (const std::exception& error) {
          TORCH_WARN("cannot abort an NCCL communicator: ", first_line(error));
        }
      });
    }
  }

  std::shared_ptr<Job> job_;
  c10::Device device_;
  std::mutex mutex_;
  std::condition_variable closed_;
  bool closing_ = false;
  std::map<std::string, std::shared_ptr<NcclCommunicator>> communicators_;
  std::thread monitor_;
};

namespace {

class NcclConnection final : public C10dConnection {
 public:
  NcclConnection(std::shared_ptr<NcclCommunicators> communicators, Members members, Transport& host)
      : communicators_(std::move(communicators)), members_(std::move(members)), host_(host) {}

  std::string name() const override { return "nccl"; }
  bool has_reduce_scatter() const override { return true; }

  void checked_barrier(Fingerprint fingerprint) override { host_.checked_barrier(fingerprint); }

  void run(Start start) override {
    if (!communicator_) {
      // If a rank is missing, this barrier's error names it, which NCCL's would not.
      host_.checked_barrier(kUnchecked);
      communicator_ = communicators_->connect(members_);
    }
    const FailureDetector& detector = *members_.job->detector;
    std::unique_lock lock(communicator_->mutex);
    communicator_->launching = true;
    communicator_->watchdog.emplace(detector);
    lock.unlock();
    c10::intrusive_ptr<c10d::Work> work;
    try {
      work = start(*communicator_->backend);
      if (work) work->wait();  // it is the current stream that waits, not the host
    } catch (const std::exception& error) {
      detector.check();
      throw PeerFailure("NCCL: " + first_line(error));
    }
    lock.lock();
    communicator_->launching = false;
    communicator_->last_work = std::move(work);
  }

 private:
  std::shared_ptr<NcclCommunicators> communicators_;
  Members members_;
  Transport& host_;
  std::shared_ptr<NcclCommunicator> communicator_;
};

}  // namespace

bool nccl_is_built() { return true; }

std::string gpu_identity(c10::Device device) {
  const auto& uuid = at::cuda::getDeviceProperties(device.index())->uuid;
  return join(std::vector<int>(std::begin(uuid.bytes), std::end(uuid.bytes)), ".");
}

std::shared_ptr<NcclCommunicators> make_nccl_communicators(const Members& world, c10::Device device,
                                                           bool share_gpus) {
  prepare_environment(world, share_gpus);
  return std::make_shared<NcclCommunicators>(world.job, device);
}

std::unique_ptr<C10dConnection> make_nccl_connection(
    const std::shared_ptr<NcclCommunicators>& communicators, const Members& members,
    Transport& host) {
  return std::make_unique<NcclConnection>(communicators, members, host);
}

}  // namespace shardwise::detail
