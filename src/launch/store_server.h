#pragma once

#include <memory>
#include <string>

#include "transport/network.h"

namespace shardwise::detail {

/// Under the job's prefix, the store key that holds the number of a rank whose process has ended.
/// `shardwise run` sets it on one host, so that no start-up waits for that rank.
constexpr const char* kExitedKey = "shardwise/exited";

/// Serves c10d's TCP store for as long as it lives.
class StoreServer {
 public:
  /// Takes over `listener`.
  StoreServer(const std::string& host, Listener listener);

  void report_exit(const std::string& job_id, int rank) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace shardwise::detail
