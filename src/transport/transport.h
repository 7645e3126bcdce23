#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "shardwise/parallel/reduce_op.h"
#include "transport/fingerprint.h"
#include "transport/liveness/deadline.h"
#include "transport/liveness/peer_failure.h"

namespace shardwise::detail {

/// A tensor's division among ranks: rank r's part is `sizes[r]` long on `dim`.
struct SplitSizes {
  int64_t dim;
  at::IntArrayRef sizes;
};

/// Moves one group's tensors. One thread at a time uses it.
///
/// Tensors are contiguous and outputs have their final shape. Reductions get uint8, signed
/// integers, 16- to 64-bit floats and their complex forms, with an operation that suits them.
/// Each call first compares `fingerprint` between ranks, and throws `CallMismatch` or
/// `PeerFailure`.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual std::string name() const = 0;

  /// How long all calls so far have waited for other ranks.
  virtual Clock::duration waited() const { return {}; }

  /// Returns once every rank has come.
  virtual void checked_barrier(Fingerprint fingerprint) = 0;
  /// `out` may be `in`.
  virtual void all_reduce(Fingerprint fingerprint, const at::Tensor& in, const at::Tensor& out,
                          ReduceOp op) = 0;
  virtual void reduce_scatter(Fingerprint fingerprint, const at::Tensor& in, SplitSizes split,
                              const at::Tensor& out, ReduceOp op) = 0;
  virtual void all_gather(Fingerprint fingerprint, const at::Tensor& in, const at::Tensor& out,
                          SplitSizes split) = 0;
  /// Part r of `in` goes to rank r; part r of `out` comes from rank r.
  virtual void all_to_all(Fingerprint fingerprint, const at::Tensor& in, SplitSizes in_split,
                          const at::Tensor& out, SplitSizes out_split) = 0;
  virtual void broadcast(Fingerprint fingerprint, const at::Tensor& x, int root) = 0;
};

}  // namespace shardwise::detail
