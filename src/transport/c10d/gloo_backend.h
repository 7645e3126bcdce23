#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <chrono>
#include <string>

namespace shardwise::detail {

/// Connects c10d's Gloo backend, blocking until all ranks have. It listens on `address`, unless
/// the user chose interfaces with GLOO_SOCKET_IFNAME.
c10::intrusive_ptr<c10d::Backend> connect_gloo(const c10::intrusive_ptr<c10d::Store>& store,
                                               int rank, int size, const std::string& address,
                                               std::chrono::milliseconds timeout);

}  // namespace shardwise::detail
