#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "transport/liveness/host_registry.h"

namespace shardwise::detail {

/// The latest calls of one rank, on all its groups. They are kept in the host's segment, where
/// other ranks can read them even while this one is stopped. Safe from any thread.
class CallLog {
 public:
  /// Without a board, or without room there, only this rank can read its log.
  CallLog(std::shared_ptr<HostRegistry> registry, int rank);
  CallLog(const CallLog&) = delete;
  CallLog& operator=(const CallLog&) = delete;
  ~CallLog();

  /// Notes a group's call number `number`, and returns the ticket for `end`.
  uint64_t begin(std::string_view group, uint64_t number, std::string_view operation,
                 std::string_view caller);
  void end(uint64_t sequence, bool failed);

  /// The world ranks whose logs `read` may find.
  std::vector<int> readable() const;
  /// A line for each of the last few calls and each unfinished one, oldest first. Empty if the
  /// log is out of reach.
  std::string read(int rank) const;

 private:
  struct Page;

  std::shared_ptr<HostRegistry> registry_;
  int rank_;
  Mapping shared_;
  std::unique_ptr<Page> unshared_;
  Page* page_;
  std::atomic<uint64_t> last_sequence_ = 0;
};

}  // namespace shardwise::detail
