#pragma once

#include <functional>
#include <memory>
#include <thread>

namespace shardwise::detail {

/// A thread that runs blocking, uninterruptible c10d calls. The caller polls while it waits, so on
/// a timeout or a peer's failure it can abandon the call and throw.
class BlockingWorker {
 public:
  BlockingWorker();
  BlockingWorker(const BlockingWorker&) = delete;
  BlockingWorker& operator=(const BlockingWorker&) = delete;
  /// Does not wait for an abandoned task.
  ~BlockingWorker();

  /// Runs `task` and rethrows what it throws, calling `poll` after each `kPollInterval`. If `poll`
  /// throws, the task is abandoned and this worker must not be used again. A task must therefore
  /// own everything that it uses. An abandoned task's captures are never freed.
  void run(std::function<void()> task, const std::function<void()>& poll);

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace shardwise::detail
