#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <functional>
#include <string>
#include <vector>

namespace simulated {

/// A Unix socket to each other rank of one communicator. Like NCCL, it reports nothing: it waits
/// for ever for a peer that is dead, or that makes another call.
class Sockets {
 public:
  /// Blocks until all ranks have come. Throws if two give the same `gpu`.
  Sockets(c10d::Store& store, int rank, int size, const std::string& gpu);
  Sockets(const Sockets&) = delete;
  Sockets& operator=(const Sockets&) = delete;
  ~Sockets();

  /// Sends the CPU tensor `sent[r]` to rank r, and fills `received[r]` from it. Tensors without
  /// values are left out. The two sides must agree on `call`, the dtype and the size. Returns
  /// false, with the tensors partly filled, once `stop` returns true.
  bool exchange(const std::string& call, at::TensorList sent, at::TensorList received,
                const std::function<bool()>& stop) const;

  /// How many of these exist.
  static int64_t count();

 private:
  std::vector<int> descriptors_;  // -1 for this rank
};

}  // namespace simulated
