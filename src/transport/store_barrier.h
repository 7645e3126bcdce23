#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <optional>
#include <string>
#include <vector>

#include "transport/liveness/blocking_worker.h"
#include "transport/liveness/deadline.h"

// Waits that are built on a c10d store. They block, so run them on a `BlockingWorker`.
namespace shardwise::detail {

/// How long past a deadline a store may take to answer before it counts as stuck.
constexpr double kStoreGraceSeconds = 3;

/// Whether all of `keys` were set in time.
bool await_keys(c10d::Store& store, const std::vector<std::string>& keys, const Deadline& deadline);

/// What `query` returns, or nothing if it throws or takes over a second. It runs on a thread of its
/// own, and must own all that it uses.
template <typename Query>
std::optional<std::invoke_result_t<Query>> ask_store(Query query) {
  const auto answer = std::make_shared<std::invoke_result_t<Query>>();
  const Deadline deadline(1);
  try {
    BlockingWorker().run([answer, query = std::move(query)] { *answer = query(); },
                         [&] {
                           if (deadline.passed()) throw std::runtime_error("no answer");
                         });
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return *answer;
}

/// A single-use barrier for `size` ranks that can tell which ones are missing. Each rank calls
/// `claim_slot`, `arrive` and `await_all`, which take a constant number of store operations.
class StoreBarrier {
 public:
  StoreBarrier(c10d::Store& store, std::string name, int size)
      : store_(store), name_(std::move(name)), size_(size) {}

  /// Registers `rank`. Returns false if another process has already registered as that rank.
  bool claim_slot(int rank);
  /// Counts this rank as arrived. Call it once, after `claim_slot`.
  void arrive();
  /// The key that is set when all ranks have arrived.
  std::string completion_key() const { return name_ + "/all"; }
  bool is_complete() { return store_.check({completion_key()}); }
  /// Returns whether all ranks arrived before the deadline.
  bool await_all(const Deadline& deadline);
  /// The ranks that have not claimed a slot. It queries the store once per rank, so use it only to
  /// report a failure.
  std::vector<int> absent_ranks();

 private:
  std::string slot(int rank) const { return name_ + "/slot/" + std::to_string(rank); }

  c10d::Store& store_;
  std::string name_;
  int size_;
};

}  // namespace shardwise::detail
