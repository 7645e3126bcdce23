#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "transport/liveness/deadline.h"
#include "transport/liveness/host_registry.h"
#include "transport/liveness/peer_failure.h"

namespace shardwise::detail {

/// The cause that a rank gives when its groups go because an exception is unwinding.
std::string threw_exception(int rank);
/// The words for a wait that ends over another rank's failure.
std::string failed_first(const std::string& cause);

/// Whether a rank's job can go on. All groups of a manager share one. Safe from any thread.
class FailureDetector {
 public:
  /// `registry` may be null: then only timeouts and this rank's own failures are seen.
  FailureDetector(double timeout_seconds, std::shared_ptr<HostRegistry> registry)
      : timeout_seconds_(timeout_seconds), registry_(std::move(registry)) {}

  double timeout_seconds() const { return timeout_seconds_; }

  /// Ends this rank's waits, and those of its host. Only the first cause is kept.
  void fail(const std::string& cause);
  /// `on_failure` will tell other hosts of the first failure. Set it before other threads use this.
  void set_on_failure(std::function<void(const std::string&)> on_failure) {
    on_failure_ = std::move(on_failure);
  }
  bool failed() const { return failed_->load(std::memory_order_acquire); }
  /// `failed()`, for a reader that must not keep the job's shared memory alive.
  std::shared_ptr<const std::atomic<bool>> failure_flag() const { return failed_; }
  /// Throws `PeerFailure` with the first cause if this rank has failed.
  void check() const {
    if (failed()) throw PeerFailure("the job has already failed: " + cause_);
  }

  /// The host's first failure, or else the departure of one of the world ranks `awaited`.
  std::optional<std::string> find_failure(std::span<const int> awaited) const;
  /// What ends a wait on the world ranks `absent` that ran out of time.
  Timeout timeout(std::span<const int> absent) const;

 private:
  double timeout_seconds_;
  std::shared_ptr<HostRegistry> registry_;
  std::function<void(const std::string&)> on_failure_;
  std::mutex mutex_;
  std::shared_ptr<std::atomic<bool>> failed_ = std::make_shared<std::atomic<bool>>(false);
  std::string cause_;  // written once, before failed_
};

/// One wait's view of the job's health.
class Watchdog {
 public:
  explicit Watchdog(const FailureDetector& detector)
      : detector_(detector), deadline_(detector.timeout_seconds()) {}

  const Deadline& deadline() const { return deadline_; }

  /// Call it after each `kPollInterval` of waiting; throws `PeerFailure` when the wait is hopeless.
  /// Another rank's trouble must be seen twice, since it may have sent its part before it went.
  void check(std::span<const int> awaited);

 private:
  const FailureDetector& detector_;
  Deadline deadline_;
  bool saw_failure_ = false;
};

}  // namespace shardwise::detail
