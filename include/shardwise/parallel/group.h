#pragma once

#include <memory>
#include <string>
#include <vector>

namespace shardwise {

namespace detail {
class Channel;
}

/// Ranks that communicate. It is a cheap value, and any copy keeps the connection alive.
/// All members must make the same calls in the same order, from one thread at a time.
class Group {
 public:
  /// A group of one, on which nothing is communicated.
  Group();
  /// For the library's own use. Programs get groups from a `ProcessGroupManager`.
  explicit Group(std::shared_ptr<detail::Channel> channel) : channel_(std::move(channel)) {}
  // Moving copies, so that a moved-from group is still a group.
  Group(const Group&) = default;
  Group& operator=(const Group&) = default;
  ~Group() = default;

  /// This rank's place in the group, from 0.
  int rank() const;
  /// The number of members.
  int size() const;
  /// The name in the layout, such as "tensor".
  const std::string& name() const;
  /// The members' world ranks, in rising order.
  const std::vector<int>& ranks() const;
  /// What carries tensors on the manager's device: "shm", "gloo" or "nccl"; "none" for one rank.
  std::string backend() const;

  /// For the library's own use.
  detail::Channel& channel() const { return *channel_; }

 private:
  std::shared_ptr<detail::Channel> channel_;
};

}  // namespace shardwise
