#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/liveness/host_registry.h"

namespace shardwise::detail {

/// A thread-safe ring buffer of one rank's latest collective calls on all groups, for timeout
/// messages. It is in shared memory, so the host's other ranks can read it even while this
/// process is stopped.
class CallLog {
 public:
  /// If `registry` is null or shared memory is full, only this rank can read its log.
  CallLog(std::shared_ptr<HostRegistry> registry, int rank);
  CallLog(const CallLog&) = delete;
  CallLog& operator=(const CallLog&) = delete;
  ~CallLog();

  /// Records the start of the group's call `number`. Returns the sequence number to pass to `end`.
  /// `failed_passes` is how many backward passes threw since the rank was last known to be in step.
  /// A call `blocks` if the program cannot go on before it ends.
  uint64_t begin(std::string_view group, uint64_t number, std::string_view operation,
                 std::string_view caller, int64_t failed_passes, bool blocks);
  void end(uint64_t sequence, bool failed);
  /// Changes that for the group's unfinished call.
  void set_blocking(std::string_view group, bool blocks);

  /// The world ranks whose logs `read` may find.
  std::vector<int> readable() const;
  /// One line for each of the last three calls and each unfinished one, oldest first. Empty if that
  /// rank's log is not in this host's shared memory.
  std::string read(int rank) const;

  /// Gives the next two calls the world ranks of one of this rank's groups.
  void add_group(const std::string& name, std::vector<int> ranks);
  /// Describes a deadlock that a failed backward pass has caused: this rank waits on one group for
  /// a rank of its host, which waits on another group in a call that this rank has skipped.
  std::optional<std::string> find_skipped_call() const;
  /// Describes a cycle of ranks on this host, this one among them, in which each is blocked by the
  /// next, and one or more are in a point-to-point call. It also records whom this rank waits for,
  /// so it finds a cycle only after all its ranks have called it.
  std::optional<std::string> find_cycle() const;

 private:
  enum class Progress : uint32_t;
  template <size_t kCapacity>
  struct FixedString;
  struct Page;

  /// Null if that rank's log is not in this host's shared memory.
  std::shared_ptr<const Page> page_of(int rank) const;
  /// Empty for a group that was not added.
  std::vector<int> members_of(const std::string& group) const;

  std::shared_ptr<HostRegistry> registry_;
  int rank_;
  mutable std::mutex groups_mutex_;
  std::map<std::string, std::vector<int>> groups_;
  Mapping shared_;
  std::unique_ptr<Page> unshared_;
  Page* page_;
  std::atomic<uint64_t> last_sequence_ = 0;
};

}  // namespace shardwise::detail
