#include "transport/network.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>
#include <optional>

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Addresses resolve(const std::string& host, uint16_t port, int type) {
  addrinfo hints{};
  hints.ai_socktype = type;
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) found = nullptr;
  return {found, freeaddrinfo};
}

std::string host_text(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

/// The local end of the route to `to`. Connecting a datagram socket sends nothing.
std::optional<std::string> source_address(const addrinfo& to) {
  const int probe = socket(to.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (probe < 0) return std::nullopt;
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof(storage);
  const bool routed =
      connect(probe, to.ai_addr, to.ai_addrlen) == 0 && getsockname(probe, address, &length) == 0;
  close(probe);
  return routed ? std::optional(host_text(address, length)) : std::nullopt;
}

std::string first_external_address() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return "127.0.0.1";
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  for (; list != nullptr; list = list->ifa_next) {
    const bool external = (list->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING;
    if (external && list->ifa_addr != nullptr && list->ifa_addr->sa_family == AF_INET) {
      return host_text(list->ifa_addr, sizeof(sockaddr_in));
    }
  }
  return "127.0.0.1";
}

/// -1, with errno set, on failure.
int open_listener(const std::string& host, uint16_t port) {
  const Addresses address = resolve(host, port, SOCK_STREAM);
  errno = EADDRNOTAVAIL;
  const int descriptor = address ? socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
  if (descriptor < 0) return -1;
  const int yes = 1;
  const int no = 0;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  setsockopt(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof(no));
  if (bind(descriptor, address->ai_addr, address->ai_addrlen) == 0 &&
      listen(descriptor, SOMAXCONN) == 0) {
    return descriptor;
  }
  const int error = errno;
  close(descriptor);
  errno = error;
  return -1;
}

/// 0 unless `descriptor` is a bound network socket.
uint16_t local_port(int descriptor) {
  sockaddr_in6 bound{};  // the port lies at the same place in an IPv4 address
  socklen_t length = sizeof(bound);
  getsockname(descriptor, reinterpret_cast<sockaddr*>(&bound), &length);
  return bound.sin6_family == AF_INET || bound.sin6_family == AF_INET6 ? ntohs(bound.sin6_port) : 0;
}

template <typename Value>
Value socket_option(int descriptor, int name) {
  Value value{};
  socklen_t length = sizeof(value);
  getsockopt(descriptor, SOL_SOCKET, name, &value, &length);
  return value;
}

}  // namespace

bool is_loopback(const std::string& host) {
  in_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) return ntohl(address.s_addr) >> 24 == 127;
  return host == "localhost" || host == "::1";
}

std::string own_address(const std::string& master) {
  if (is_loopback(master)) return "127.0.0.1";
  const Addresses found = resolve(master, 1, SOCK_DGRAM);
  for (const addrinfo* to = found.get(); to != nullptr; to = to->ai_next) {
    // Debian maps a host's own name to 127.0.1.1, which is of no use to other hosts.
    const auto source = source_address(*to);
    if (source && !is_loopback(*source)) return *source;
  }
  return first_external_address();
}

std::optional<std::string> try_connecting(const std::string& host, uint16_t port) {
  const Addresses found = resolve(host, port, SOCK_STREAM);
  std::string problem = "no host has that name";
  for (const addrinfo* to = found.get(); to != nullptr; to = to->ai_next) {
    const int probe = socket(to->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const timeval limit{.tv_sec = 5, .tv_usec = 0};  // for a firewall that drops the packets
    setsockopt(probe, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
    const bool connected = probe >= 0 && connect(probe, to->ai_addr, to->ai_addrlen) == 0;
    const int error = errno;
    close(probe);
    if (connected) return std::nullopt;
    problem = std::strerror(error == EINPROGRESS ? ETIMEDOUT : error);
  }
  return problem;
}

bool is_socket_on_port(int descriptor, uint16_t port) {
  return local_port(descriptor) == port && socket_option<int>(descriptor, SO_TYPE) == SOCK_STREAM;
}

bool is_socket_with_timeout(int descriptor, std::chrono::seconds timeout) {
  return socket_option<timeval>(descriptor, SO_RCVTIMEO).tv_sec == timeout.count();
}

Listener listen_on(const std::string& host, uint16_t port) {
  const bool all_interfaces = !is_loopback(host);
  int descriptor = open_listener(all_interfaces        ? "::"
                                 : host == "localhost" ? "127.0.0.1"
                                                       : host,
                                 port);
  if (descriptor < 0 && all_interfaces && errno != EADDRINUSE) {
    descriptor = open_listener("0.0.0.0", port);  // a host without IPv6
  }
  if (descriptor < 0) {
    throw ConfigError(concat("cannot listen on port ", port, ": ", std::strerror(errno),
                             "; give another as ", kPortSettings));
  }
  return {descriptor, local_port(descriptor)};
}

}  // namespace shardwise::detail
