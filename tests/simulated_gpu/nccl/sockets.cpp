#include "simulated_gpu/nccl/sockets.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <span>

namespace simulated {
namespace {

std::atomic<int64_t> live_count = 0;

int checked(ssize_t result) {
  TORCH_CHECK(result >= 0, "simulated NCCL: ", c10::utils::str_error(errno));
  return static_cast<int>(result);
}

int new_socket() { return checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)); }

/// Listens on a name that the kernel chooses, and returns the bytes of that address.
std::vector<uint8_t> listen_on(int listener, int backlog) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  checked(bind(listener, generic, sizeof(address.sun_family)));
  checked(listen(listener, backlog));
  socklen_t length = sizeof(address);
  checked(getsockname(listener, generic, &length));
  const auto* bytes = reinterpret_cast<uint8_t*>(&address);
  return {bytes, bytes + length};
}

/// One tensor on its way to or from a peer, behind a tag that describes the call.
class Transfer {
 public:
  Transfer(int descriptor, bool sends, const std::string& call, const at::Tensor& x)
      : descriptor_(descriptor),
        sends_(sends),
        tag_(c10::get_hash(call, x.scalar_type(), x.numel())),
        wire_tag_(tag_),
        values_(static_cast<char*>(x.data_ptr()), x.nbytes()) {}

  bool is_done() const { return moved_ == sizeof(tag_) + values_.size(); }
  /// `poll` ignores a negative descriptor.
  pollfd awaited() const {
    return {stuck_ || is_done() ? -1 : descriptor_, sends_ ? short{POLLOUT} : short{POLLIN}, 0};
  }

  void advance() {
    while (!stuck_ && !is_done()) {
      const std::span<char> rest =
          moved_ < sizeof(tag_)
              ? std::span(reinterpret_cast<char*>(&wire_tag_), sizeof(tag_)).subspan(moved_)
              : values_.subspan(moved_ - sizeof(tag_));
      const ssize_t bytes =
          sends_ ? send(descriptor_, rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL)
                 : recv(descriptor_, rest.data(), rest.size(), MSG_DONTWAIT);
      if (bytes < 0 && errno == EAGAIN) return;
      moved_ += std::max<ssize_t>(bytes, 0);
      stuck_ = bytes <= 0 || (moved_ >= sizeof(tag_) && wire_tag_ != tag_);
    }
  }

 private:
  int descriptor_;
  bool sends_;
  size_t tag_;
  size_t wire_tag_;
  std::span<char> values_;
  size_t moved_ = 0;
  bool stuck_ = false;  // the peer is gone, or is in another call
};

}  // namespace

Sockets::Sockets(c10d::Store& store, int rank, int size, const std::string& gpu)
    : descriptors_(size, -1) {
  const int listener = new_socket();
  const auto close_listener = c10::make_scope_exit([&] { close(listener); });
  store.set(c10::str("address/", rank), listen_on(listener, size));
  store.set(c10::str("gpu/", rank), gpu);
  for (int peer = 0; peer < size; ++peer) {
    TORCH_CHECK(peer == rank || store.get_to_str(c10::str("gpu/", peer)) != gpu,
                "simulated NCCL: Duplicate GPU detected: ranks ", rank, " and ", peer);
  }
  for (int peer = 0; peer < rank; ++peer) {
    const std::vector<uint8_t> address = store.get(c10::str("address/", peer));
    descriptors_[peer] = new_socket();
    checked(connect(descriptors_[peer], reinterpret_cast<const sockaddr*>(address.data()),
                    address.size()));
    checked(send(descriptors_[peer], &rank, sizeof(rank), MSG_NOSIGNAL));
  }
  for (int later = rank + 1; later < size; ++later) {
    const int descriptor = checked(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
    int peer = -1;
    checked(recv(descriptor, &peer, sizeof(peer), MSG_WAITALL));
    descriptors_.at(peer) = descriptor;
  }
  ++live_count;
}

Sockets::~Sockets() {
  for (const int descriptor : descriptors_) {
    if (descriptor >= 0) close(descriptor);
  }
  --live_count;
}

bool Sockets::exchange(const std::string& call, at::TensorList sent, at::TensorList received,
                       const std::function<bool()>& stop) const {
  std::vector<Transfer> transfers;
  for (size_t peer = 0; peer < descriptors_.size(); ++peer) {
    for (const auto& [sends, x] : {std::pair{true, sent[peer]}, {false, received[peer]}}) {
      if (descriptors_[peer] < 0 || !x.defined() || x.numel() == 0) continue;
      transfers.emplace_back(descriptors_[peer], sends, call, x);
    }
  }
  while (!stop()) {
    std::vector<pollfd> awaited;
    for (Transfer& transfer : transfers) {
      transfer.advance();
      if (!transfer.is_done()) awaited.push_back(transfer.awaited());
    }
    if (awaited.empty()) return true;
    poll(awaited.data(), awaited.size(), /*timeout=*/20);
  }
  return false;
}

int64_t Sockets::count() { return live_count; }

}  // namespace simulated
