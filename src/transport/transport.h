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

/// The interface that each backend implements to run one group's collectives. It is not
/// thread-safe: one thread at a time may use it.
///
/// Tensors are contiguous, and outputs already have their final shape. Reductions are called only
/// on uint8, signed integers, 16- to 64-bit floats and complex floats, with an operation that is
/// valid for the dtype. Each call first compares `fingerprint` between the ranks, and throws
/// `CallMismatch` if it differs. It throws `PeerFailure` if a rank fails or times out.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual std::string name() const = 0;

  /// Whether this rank reaches the other members on its host through shared memory.
  virtual bool shares_memory() const { return false; }

  /// How long all calls so far have waited for other ranks.
  virtual Clock::duration waited() const { return {}; }

  /// Whether a call takes scratch memory in proportion to its tensors. If so, large ones are passed
  /// in pieces.
  virtual bool copies() const { return false; }
  /// The same, for this all-reduce.
  virtual bool all_reduce_copies(const at::Tensor& /*in*/, ReduceOp) const { return copies(); }
  /// Whether the input of an all-gather may be this rank's own part of the output.
  virtual bool gathers_in_place() const { return false; }

  /// A barrier that also compares `fingerprint` between the ranks.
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
