#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "transport/liveness/call_log.h"
#include "transport/liveness/deadline.h"
#include "transport/liveness/fork_safety.h"
#include "transport/liveness/host_registry.h"
#include "transport/liveness/peer_failure.h"

namespace shardwise::detail {

/// The failure message of a rank whose groups are destroyed during stack unwinding.
std::string threw_exception(int rank);
/// The message for a wait that ends because another rank failed with `cause`.
std::string failed_first(const std::string& cause);

struct FirstFailure {
  std::atomic<bool> has_happened = false;
  std::string cause;  // written once, before `has_happened`
};

/// Records this rank's first failure, and detects failures and exits of the host's other ranks. All
/// groups of a manager share one. It is thread-safe.
class FailureDetector {
 public:
  /// `registry` may be null: then only timeouts and this rank's own failures are seen.
  /// `timeout_setting` is the user's name for the timeout.
  FailureDetector(double timeout_seconds, std::shared_ptr<HostRegistry> registry,
                  const char* timeout_setting = "timeout_seconds")
      : timeout_seconds_(timeout_seconds),
        timeout_setting_(timeout_setting),
        registry_(std::move(registry)) {}

  double timeout_seconds() const { return timeout_seconds_.load(std::memory_order_relaxed); }
  /// For the waits that start from now on.
  void set_timeout(double seconds) { timeout_seconds_.store(seconds, std::memory_order_relaxed); }

  /// Marks the job as failed, which makes every wait on this host throw. The first cause is kept.
  /// In a forked child it does nothing.
  void fail(const std::string& cause);
  /// `on_failure` is called on the first failure, to tell other hosts. Set it before other threads
  /// use this object.
  void set_on_failure(std::function<void(const std::string&)> on_failure) {
    on_failure_ = std::move(on_failure);
  }
  /// Lets `find_deadlock` and `find_cycle` read the ranks' calls. Set it before other threads use
  /// this object.
  void set_call_log(std::shared_ptr<const CallLog> calls) { calls_ = std::move(calls); }
  bool failed() const { return first_->has_happened.load(std::memory_order_acquire); }
  /// For a reader that must not keep the job's shared memory alive.
  std::shared_ptr<const FirstFailure> first_failure() const { return first_; }
  /// Throws `PeerFailure` with the first cause if this rank has failed.
  void check() const {
    if (failed()) throw PeerFailure("the job has already failed: " + first_->cause);
  }

  /// Describes the first failure on this host, or else the exit of a world rank in `awaited`.
  std::optional<std::string> find_failure(std::span<const int> awaited) const;
  /// The same, except that a rank which has left normally does not count.
  std::optional<std::string> find_crash(std::span<const int> awaited) const;
  std::optional<std::string> find_deadlock() const {
    return calls_ ? calls_->find_skipped_call() : std::nullopt;
  }
  std::optional<std::string> find_cycle() const {
    return calls_ ? calls_->find_cycle() : std::nullopt;
  }
  /// The exception for a wait that timed out on the world ranks `absent`.
  Timeout timeout(std::span<const int> absent) const { return timeout(absent, timeout_seconds()); }
  Timeout timeout(std::span<const int> absent, double seconds) const;

 private:
  OwningProcess owner_;
  std::atomic<double> timeout_seconds_;
  const char* timeout_setting_;
  std::shared_ptr<HostRegistry> registry_;
  std::function<void(const std::string&)> on_failure_;
  std::shared_ptr<const CallLog> calls_;
  std::mutex mutex_;
  std::shared_ptr<FirstFailure> first_ = std::make_shared<FirstFailure>();
};

/// Lengthens this thread's timeouts while it lives. It is for a wait on a rank that may be waiting
/// for a third: that rank then times out first, and names the one that is really absent.
class GracePeriod {
 public:
  explicit GracePeriod(double seconds) : earlier_(std::exchange(seconds_, seconds)) {}
  GracePeriod(const GracePeriod&) = delete;
  GracePeriod& operator=(const GracePeriod&) = delete;
  ~GracePeriod() { seconds_ = earlier_; }

  static double seconds() { return seconds_; }

 private:
  static inline thread_local double seconds_ = 0;
  double earlier_;
};

/// Holds the deadline of a single wait, and checks for failures during it.
class Watchdog {
 public:
  explicit Watchdog(const FailureDetector& detector)
      : detector_(detector), deadline_(detector.timeout_seconds() + GracePeriod::seconds()) {}

  const Deadline& deadline() const { return deadline_; }

  /// Call it after each `kPollInterval` of waiting. Throws `PeerFailure` if the job has failed, a
  /// rank in `awaited` has exited, or a deadlock is found. What another rank has done must be seen
  /// on two consecutive calls, because it may have sent its data first. The caller checks
  /// `deadline()`.
  void check(std::span<const int> awaited);

 private:
  const FailureDetector& detector_;
  PollingScope polling_;
  Clock::time_point start_ = Clock::now();
  Deadline deadline_;
  bool saw_failure_ = false;
  std::optional<std::string> cycle_;
  int cycle_polls_ = 0;  // in a row, that have found `cycle_`
};

}  // namespace shardwise::detail
