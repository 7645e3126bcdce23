#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "parallel/backend/backend_work.h"
#include "parallel/groups/communicator.h"
#include "transport/c10d/gloo_connection.h"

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

/// One process group's connections to its other ranks.
struct GroupConnections {
  std::shared_ptr<Communicator> communicator;
  /// For what the communicator does not do. Null in a group of one. It shares no sockets with the
  /// communicator's own Gloo, whose messages would collide with the tags of a program's sends.
  std::shared_ptr<GlooConnection> gloo;
};

/// Waits for all ranks. Nothing connects later, since the store may end with its rank.
std::shared_ptr<GroupConnections> connect_process_group(const BackendSetup& setup);

inline double in_seconds(std::chrono::milliseconds time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace shardwise::detail
