#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "transport/job.h"
#include "transport/liveness/blocking_worker.h"

namespace shardwise::detail {

/// What one rank brings to start-up.
struct RankInfo {
  int rank;
  int size;
  double timeout_seconds;
  /// Lines that must be the same on all ranks.
  std::string settings;
  /// Why this rank cannot start, if it cannot. All ranks then get this error.
  std::string problem = {};
  /// Something that no two ranks may both claim, such as a GPU, and the error if they do.
  std::string claim = {};
  std::string claim_conflict = {};
};

/// A manager's start-up, at a constant number of store operations for each rank.
///
/// A store outlives torchrun's restarts and serves several managers, so each start-up is a
/// numbered generation with keys of its own. Rank 0 opens the next one. Any other rank tries the
/// newest, and moves on if that is over, has its seat taken, or is closed by a later rank 0.
class Rendezvous {
 public:
  /// Meets all ranks, blocking `store` meanwhile. Throws `ConfigError` on all of them if one has a
  /// problem or other settings, and `PeerError`, naming them, if some never come.
  Rendezvous(const c10::intrusive_ptr<c10d::Store>& store, const RankInfo& info);

  const std::shared_ptr<Job>& job() const { return job_; }

  void publish(const std::string& key, const std::string& value);
  /// What the world rank `from` publishes under `key`.
  std::string fetch(const std::string& key, int from);
  /// Ends start-up. Rank 0, which may hold the store, waits until no rank is still reading.
  void finish();

 private:
  void await_finished();
  void run_blocking(std::function<void()> task, const std::vector<int>& awaited = {});

  RankInfo info_;
  std::shared_ptr<Job> job_;
  BlockingWorker worker_;
};

}  // namespace shardwise::detail
