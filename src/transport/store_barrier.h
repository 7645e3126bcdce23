#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <string>
#include <vector>

#include "transport/liveness/deadline.h"

// Waits on a store. These block, so they belong on a `BlockingWorker`.
namespace shardwise::detail {

/// How long past a deadline a store may take to answer before it counts as stuck.
constexpr double kStoreGraceSeconds = 3;

/// Whether all of `keys` were set in time.
bool await_keys(c10d::Store& store, const std::vector<std::string>& keys, const Deadline& deadline);

/// Counts `size` ranks in, at a constant number of store operations each.
class StoreBarrier {
 public:
  StoreBarrier(c10d::Store& store, std::string name, int size)
      : store_(store), name_(std::move(name)), size_(size) {}

  /// False if this rank's seat was already taken.
  bool claim_slot(int rank);
  /// Counts a seated rank as present.
  void arrive();
  bool is_complete() { return store_.check({name_ + "/all"}); }
  /// Whether all answered in time.
  bool await_all(const Deadline& deadline);
  /// The ranks that have no seat. It asks once for each rank, so it is for failures only.
  std::vector<int> absent_ranks();

 private:
  std::string slot(int rank) const { return name_ + "/seat/" + std::to_string(rank); }

  c10d::Store& store_;
  std::string name_;
  int size_;
};

}  // namespace shardwise::detail
