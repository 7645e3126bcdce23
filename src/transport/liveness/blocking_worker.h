#pragma once

#include <functional>
#include <memory>
#include <thread>

namespace shardwise::detail {

/// A thread for calls into c10d that block and cannot be interrupted. The caller waits for them
/// in a way that can be: it may give up, and leave the thread behind.
class BlockingWorker {
 public:
  BlockingWorker();
  BlockingWorker(const BlockingWorker&) = delete;
  BlockingWorker& operator=(const BlockingWorker&) = delete;
  /// Never waits for an errand that was given up.
  ~BlockingWorker();

  /// Runs `task` and rethrows what it throws, calling `poll` after each `kPollInterval`. If
  /// `poll` throws, the errand is abandoned and the courier is spent. So an errand must own all
  /// that it uses, and that is then never freed.
  void run(std::function<void()> task, const std::function<void()>& poll);

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace shardwise::detail
