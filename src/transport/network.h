#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace shardwise::detail {

/// The same default as torchrun's.
constexpr uint16_t kDefaultPort = 29500;
/// Where a user gives the port, for messages.
constexpr const char* kPortSettings =
    "--master-port to shardwise run or torchrun, or else as MASTER_PORT";

/// Whether `host` is written as a loopback address. A host name that only resolves to one is not:
/// other hosts may know that name by a real address.
bool is_loopback(const std::string& host);

/// The address at which this host can be reached by ranks that reach `master`.
std::string own_address(const std::string& master);

/// Opens a TCP connection and closes it again. Returns why that failed, or nothing if it worked.
std::optional<std::string> try_connecting(const std::string& host, uint16_t port);

/// Whether `descriptor` is a TCP socket that listens on `port`, or was accepted from one that does.
bool is_socket_on_port(int descriptor, uint16_t port);
/// Whether `descriptor` is a socket whose receive timeout, in whole seconds, is `timeout`.
bool is_socket_with_timeout(int descriptor, std::chrono::seconds timeout);

struct Listener {
  int descriptor;
  uint16_t port;
};

/// Listens on the loopback address `host`, or on every interface if `host` is not one. Port 0
/// takes a free one. Throws `ConfigError`.
Listener listen_on(const std::string& host, uint16_t port);

}  // namespace shardwise::detail
