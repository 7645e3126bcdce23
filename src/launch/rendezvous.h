#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "transport/job.h"
#include "transport/liveness/blocking_worker.h"
#include "transport/shm/region.h"

namespace shardwise::detail {

/// One rank's input to the rendezvous.
struct RankInfo {
  int rank;
  int size;
  double timeout_seconds;
  /// Lines that must be the same on all ranks.
  std::string settings;
  /// Why this rank cannot start, if it cannot. All ranks then get this error.
  std::string problem = {};
  /// A resource that only one rank may use, such as a GPU, and the error if two ranks claim it.
  std::string claim = {};
  std::string claim_conflict = {};
  /// Whether the launcher sets `kExitedKey`. A waiting rank then polls the store.
  bool watch_exits = false;
  /// For a group of torch.distributed: each member's rank in the whole job, which the `Job` and all
  /// messages then use.
  std::vector<int> world_ranks = {};

  bool is_process_group() const { return !world_ranks.empty(); }
  int world_rank(int member) const { return is_process_group() ? world_ranks[member] : member; }
};

/// Throws `ConfigError`, which names `caller`, unless a program's own store, rank and size fit.
void check_given_store(const char* caller, const c10d::Store* store, int rank, int size);
/// The host that serves `store`. Empty unless it is a TCP store, under any prefixes.
std::string address_of(c10::intrusive_ptr<c10d::Store> store);

/// The start-up of a manager or a c10d backend: waits for all ranks, checks that their settings
/// agree and creates the `Job`. Each rank makes a constant number of store operations.
///
/// A store outlives torchrun's restarts and can serve several managers, so each start-up is a
/// numbered generation with its own key prefix. Rank 0 opens a new generation. Every other rank
/// tries the newest one, and moves to the next if that one has finished, already has a process with
/// this rank, or is closed by a later rank 0.
class Rendezvous {
 public:
  /// Waits for all ranks, during which no other thread can use `store`. Throws `ConfigError` on
  /// every rank if one has a `problem` or different settings, and `PeerError` with the missing
  /// ranks if some do not arrive in time.
  Rendezvous(const c10::intrusive_ptr<c10d::Store>& store, const RankInfo& info);

  const std::shared_ptr<Job>& job() const { return job_; }

  void publish(const std::string& key, const std::string& value);
  /// Waits for the value that the world rank `from` publishes under `key`.
  std::string fetch(const std::string& key, int from);
  /// The shared memory of the `members` on this host, who must all call it. Empty if this rank is
  /// alone here, or if there is no room.
  std::optional<Region> share_region(const Members& members);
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
