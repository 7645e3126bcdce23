#include "transport/liveness/failure_detector.h"

#include "util/text.h"

namespace shardwise::detail {

std::string threw_exception(int rank) {
  return concat("rank ", rank, " threw an exception; see its output");
}

std::string failed_first(const std::string& cause) { return "the job failed first at: " + cause; }

void Health::fail(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (failed()) return;
  cause_ = cause;
  failed_->store(true, std::memory_order_release);
  if (board_) board_->post_failure(cause);
  if (herald_) herald_(cause);
}

std::optional<std::string> Health::trouble(std::span<const int> awaited) const {
  if (!board_) return std::nullopt;
  std::optional<std::string> departure;
  for (const int rank : awaited) {
    departure = board_->departure(rank);
    if (departure) break;
  }
  // Read last and preferred: a rank that left over a failure posted that first.
  if (const auto failure = board_->failure()) return failed_first(*failure);
  return departure;
}

Timeout Health::timeout(std::span<const int> absent) const {
  return {concat("timed out after ", timeout_seconds_, " s waiting for ",
                 absent.empty() ? "the other ranks" : name_ranks(absent),
                 "; every rank of a group must make the same calls (raise `timeout_seconds` if a "
                 "rank is only slow)"),
          {absent.begin(), absent.end()}};
}

void Watch::check(std::span<const int> awaited) {
  health_.check();
  const auto trouble = health_.trouble(awaited);
  if (trouble && troubled_) throw Stall(*trouble);
  troubled_ = trouble.has_value();
}

}  // namespace shardwise::detail
