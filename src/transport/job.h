#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>
#include <string>
#include <vector>

#include "transport/liveness/call_log.h"
#include "transport/liveness/failure_detector.h"

namespace shardwise::detail {

/// Where in a job's store a rank that fails leaves the cause.
constexpr const char* kFailureKey = "failure";

/// What all of one manager's groups share on one rank.
struct Job {
  int rank;
  /// This job's own keys. It blocks, so a thread that waits on it uses a `clone()`.
  c10::intrusive_ptr<c10d::Store> store;
  /// Null if this rank has no shared memory.
  std::shared_ptr<HostRegistry> registry;
  std::shared_ptr<FailureDetector> detector;
  std::shared_ptr<CallLog> calls;
  /// Where the store is, if known. Gloo listens on the interface that leads there.
  std::string master_address;
  /// Keeps rank 0 serving the store while this rank may still need it.
  std::shared_ptr<void> store_lease;
};

/// One group as its transports see it.
struct Members {
  std::shared_ptr<Job> job;
  std::string key;         // tells this group's store keys from all others of the job
  std::vector<int> ranks;  // in the world
  int rank;                // an index into `ranks`

  int size() const { return static_cast<int>(ranks.size()); }
};

}  // namespace shardwise::detail
