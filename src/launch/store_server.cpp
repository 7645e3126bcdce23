#include "launch/store_server.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "transport/liveness/block_sigpipe.h"

namespace shardwise::detail {

struct StoreServer::State {
  c10::intrusive_ptr<c10d::Store> store;
};

StoreServer::StoreServer(const std::string& host, Listener listener)
    : state_(std::make_shared<State>()) {
  c10d::TCPStoreOptions options;
  options.port = listener.port;
  options.isServer = true;
  options.waitWorkers = false;
  options.masterListenFd = listener.descriptor;
  // The host only tells the server's own client where to connect.
  const bool numeric_loopback = is_loopback(host) && host != "localhost";
  const BlockSigpipe for_the_servers_thread;
  state_->store =
      c10::make_intrusive<c10d::TCPStore>(numeric_loopback ? host : "127.0.0.1", options);
}

void StoreServer::report_exit(const std::string& job_id, int rank) const {
  c10d::PrefixStore(job_id, state_->store).set(kExitedKey, std::to_string(rank));
}

}  // namespace shardwise::detail
