#include "transport/store_barrier.h"

namespace shardwise::detail {

bool await_keys(c10d::Store& store, const std::vector<std::string>& keys,
                const Deadline& deadline) {
  // Stores count milliseconds in an int, so a long wait is made of several.
  constexpr std::chrono::milliseconds kLongest = std::chrono::hours(24);
  while (true) {
    try {
      store.wait(keys, std::min(deadline.left(), kLongest));
      return true;
    } catch (const std::exception&) {
      // Each kind of store has its own type for a timeout. A broken store throws again here.
      if (store.check(keys)) return true;
      if (deadline.passed()) return false;
    }
  }
}

bool StoreBarrier::claim_slot(int rank) { return store_.add(slot(rank), 1) == 1; }

void StoreBarrier::arrive() {
  if (store_.add(name_ + "/count", 1) == size_) store_.set(completion_key(), "");
}

bool StoreBarrier::await_all(const Deadline& deadline) {
  return await_keys(store_, {completion_key()}, deadline);
}

std::vector<int> StoreBarrier::absent_ranks() {
  std::vector<int> absent;
  for (int rank = 0; rank < size_; ++rank) {
    if (!store_.check({slot(rank)})) absent.push_back(rank);
  }
  return absent;
}

}  // namespace shardwise::detail
