#include "launch/store_server.h"

#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace shardwise::detail {

std::shared_ptr<void> serve_store(const std::string& host, Listener listener) {
  c10d::TCPStoreOptions options;
  options.port = listener.port;
  options.isServer = true;
  options.waitWorkers = false;
  options.masterListenFd = listener.descriptor;
  // The host only tells the server's own client where to connect.
  const bool numeric_loopback = is_loopback(host) && host != "localhost";
  return std::make_shared<c10::intrusive_ptr<c10d::Store>>(
      c10::make_intrusive<c10d::TCPStore>(numeric_loopback ? host : "127.0.0.1", options));
}

}  // namespace shardwise::detail
