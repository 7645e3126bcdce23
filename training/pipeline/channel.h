#pragma once

#include <deque>

#include "parallel/groups/work.h"
#include "shardwise/parallel/group.h"

// One direction between two neighbouring stages. Each has a group of its own, so that activations
// and gradients never wait for each other. The transfers run in the background, except on NCCL.
namespace shardwise::detail {

class Sender {
 public:
  /// `what` names the messages, such as "activations".
  Sender(const Group& pipeline, int to, const std::string& what);

  /// Starts the next message. It first waits for an earlier one if too many are under way.
  void send(std::vector<at::Tensor> tensors);
  /// Waits until all have arrived.
  void finish();

 private:
  Group pair_;
  std::deque<std::shared_ptr<Work>> started_;
  int sent_ = 0;
};

class Receiver {
 public:
  /// It will get `count` messages.
  Receiver(const Group& pipeline, int from, const std::string& what, int count);

  bool has_started(int index) const { return index < taken_ + std::ssize(started_); }
  /// Starts the receives up to that of message `index`, unless they have been started.
  void start_through(int index);
  /// Waits for the next message.
  std::vector<at::Tensor> take();

 private:
  /// Starts the next receive before the schedule does, if that cannot block.
  void start_early();

  Group pair_;
  int count_;
  std::deque<std::shared_ptr<Work>> started_;
  int taken_ = 0;
};

}  // namespace shardwise::detail
