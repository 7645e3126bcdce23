#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "parallel/backend/backend_work.h"
#include "parallel/groups/communicator.h"
#include "transport/c10d/c10d_connection.h"

namespace shardwise::detail {

struct BackendSetup {
  c10::intrusive_ptr<c10d::Store> store;
  int rank;
  int size;
  std::chrono::milliseconds timeout;
  std::vector<int> world_ranks = {};  // of a subgroup's members, for messages
  ErrorHook on_error = nullptr;
  /// If it is true during a shutdown, unfinished calls fail, since peers may never make them.
  bool (*is_handling_exception)() = nullptr;
};

/// One process group's connections to its other ranks. In a group of one, all but the communicator
/// are null.
struct GroupConnections {
  std::shared_ptr<Communicator> communicator;
  /// For what the communicator does not do.
  std::shared_ptr<C10dConnection> gloo;
  c10::intrusive_ptr<c10d::Backend> gloo_backend;  // the one inside `gloo`
};

/// Waits for all ranks. Nothing connects later, since the store may end with its rank.
std::shared_ptr<GroupConnections> connect_process_group(const BackendSetup& setup);

inline double in_seconds(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace shardwise::detail
