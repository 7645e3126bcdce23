#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace shardwise {

namespace detail {
class Communicator;
}

/// A group's communication on this rank. In a group of one, the counters stay at zero.
struct GroupCounters {
  /// Collective calls, those of layers and gradient buckets included.
  int64_t calls = 0;
  /// The size of this rank's input to those calls.
  int64_t bytes = 0;
  /// Time that those calls spent waiting for other ranks. On Gloo it includes the transfer; on
  /// NCCL it is the host's time alone.
  double waiting_seconds = 0;
};

/// A set of ranks that communicate. It is cheap to copy, and any copy keeps the connection alive.
/// All members must make the same calls in the same order, from one thread at a time.
class Group {
 public:
  /// A group of one, on which nothing is communicated.
  Group();
  /// For the library's own use. Programs get groups from a `ProcessGroupManager`.
  explicit Group(std::shared_ptr<detail::Communicator> communicator)
      : communicator_(std::move(communicator)) {}
  // There are no move operations, so that a moved-from group stays valid.
  Group(const Group&) = default;
  Group& operator=(const Group&) = default;
  ~Group() = default;

  /// This rank's index in the group, from 0.
  int rank() const;
  /// The number of members.
  int size() const;
  /// The name in the layout, such as "tensor".
  const std::string& name() const;
  /// The members' world ranks, in rising order.
  const std::vector<int>& ranks() const;
  /// The backend for tensors on the manager's device: "shm", "gloo" or "nccl"; "none" for one rank.
  /// A CPU group that spans hosts is "gloo", though its ranks on each host share memory.
  std::string backend() const;
  /// The totals since the manager was made. Safe from any thread.
  GroupCounters counters() const;

  /// For the library's own use.
  detail::Communicator& communicator() const { return *communicator_; }
  /// The same, under the name that it was released with.
  detail::Communicator& channel() const { return communicator(); }

 private:
  std::shared_ptr<detail::Communicator> communicator_;
};

}  // namespace shardwise
