#include "transport/liveness/failure_detector.h"

#include <utility>

#include "transport/liveness/interrupt.h"
#include "util/text.h"

namespace shardwise::detail {

std::string threw_exception(int rank) {
  return concat("rank ", rank, " threw an exception; see its output");
}

std::string failed_first(const std::string& cause) { return "the job failed first at: " + cause; }

void FailureDetector::fail(const std::string& cause) {
  if (owner_.is_inherited()) return;
  const std::lock_guard lock(mutex_);
  if (failed()) return;
  first_->cause = cause;
  first_->has_happened.store(true, std::memory_order_release);
  if (registry_) registry_->post_failure(cause);
  if (on_failure_) on_failure_(cause);
}

std::optional<std::string> FailureDetector::find_failure(std::span<const int> awaited) const {
  if (!registry_) return std::nullopt;
  std::optional<std::string> exit_reason;
  for (const int rank : awaited) {
    exit_reason = registry_->exit_reason(rank);
    if (exit_reason) break;
  }
  // A posted failure takes precedence. It is read last because a failing rank posts it before it
  // exits, so an exit seen above implies that the cause is visible here.
  if (const auto failure = registry_->failure()) return failed_first(*failure);
  return exit_reason;
}

std::optional<std::string> FailureDetector::find_crash(std::span<const int> awaited) const {
  std::vector<int> dead;
  for (const int rank : awaited) {
    if (registry_ && registry_->has_died(rank)) dead.push_back(rank);
  }
  return find_failure(dead);
}

Timeout FailureDetector::timeout(std::span<const int> absent, double seconds) const {
  return {concat("timed out after ", seconds, " s waiting for ",
                 absent.empty() ? "the other ranks" : name_ranks(absent),
                 "; every rank of a group must make the same calls (raise `", timeout_setting_,
                 "` if a rank is only slow)"),
          {absent.begin(), absent.end()}};
}

void Watchdog::check(std::span<const int> awaited) {
  detector_.check();
  if (interrupted_since(start_)) throw PeerFailure(kInterrupted);
  auto failure = detector_.find_failure(awaited);
  if (!failure) failure = detector_.find_deadlock();
  if (failure && saw_failure_) throw PeerFailure(*failure);
  saw_failure_ = failure.has_value();

  // The logs are read one after another, so only a cycle that stays the same is a real one.
  constexpr int kCyclePolls = 10;
  const auto earlier = std::exchange(cycle_, detector_.find_cycle());
  cycle_polls_ = cycle_ && cycle_ == earlier ? cycle_polls_ + 1 : 0;
  if (cycle_ && cycle_polls_ >= kCyclePolls) throw PeerFailure(*cycle_);
}

}  // namespace shardwise::detail
