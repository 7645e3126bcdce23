#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "transport/liveness/call_log.h"
#include "transport/liveness/failure_detector.h"

namespace shardwise::detail {

/// The store key under which a failing rank writes the cause.
constexpr const char* kFailureKey = "failure";

/// What all of one manager's groups share on one rank.
struct Job {
  int rank;
  /// The store, under this job's key prefix. A wait blocks the whole connection, so a thread that
  /// waits uses a `clone()`.
  c10::intrusive_ptr<c10d::Store> store;
  /// Null if this rank has no shared memory.
  std::shared_ptr<HostRegistry> registry;
  std::shared_ptr<FailureDetector> detector;
  std::shared_ptr<CallLog> calls;
  /// The store's address, if known. Gloo listens on the interface that routes to it.
  std::string master_address;
  /// Keeps rank 0 serving the store while this rank may still need it.
  std::shared_ptr<void> store_lease;
  /// The number of ranks.
  int size = 0;
  /// For each world rank, a number that it shares with the ranks whose memory it shares. Empty if
  /// all ranks do.
  std::vector<int> hosts = {};

  int host_of(int world_rank) const { return hosts.empty() ? 0 : hosts[world_rank]; }
  bool is_here(int world_rank) const { return host_of(world_rank) == host_of(rank); }
};

/// A group's ranks, and this rank's index among them.
struct Members {
  std::shared_ptr<Job> job;
  std::string key;              // the prefix of this group's store keys, unique within the job
  std::vector<int> ranks;       // world ranks
  int rank;                     // an index into `ranks`
  bool is_independent = false;  // its calls are not ordered with a manager's own
  bool is_subgroup = false;     // any of a group's ranks, and not a line or plane of the grid

  int size() const { return static_cast<int>(ranks.size()); }

  int count_on_this_host() const {
    return static_cast<int>(
        std::ranges::count_if(ranks, [&](int one) { return job->is_here(one); }));
  }
  bool spans_hosts() const { return count_on_this_host() < size(); }
  /// The members that are on this rank's host.
  Members on_this_host() const {
    Members local = *this;
    std::erase_if(local.ranks, [&](int one) { return !job->is_here(one); });
    if (local.size() == size()) return local;
    local.key += "/host/" + std::to_string(local.ranks.front());
    local.rank = static_cast<int>(std::ranges::find(local.ranks, job->rank) - local.ranks.begin());
    return local;
  }
};

}  // namespace shardwise::detail
