#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <functional>
#include <string>

#include "transport/fingerprint.h"
#include "transport/liveness/deadline.h"
#include "transport/liveness/peer_failure.h"

namespace shardwise::detail {

/// Wraps a `c10d::Backend` (Gloo or NCCL) and adds what c10d leaves to its caller: connecting on
/// first use, comparing calls between ranks, and turning a failed wait into a `PeerFailure`.
class C10dConnection {
 public:
  /// Starts one collective. It must own its tensors, since it may outlive a failed call.
  using Start = std::function<c10::intrusive_ptr<c10d::Work>(c10d::Backend&)>;

  C10dConnection() = default;
  C10dConnection(const C10dConnection&) = delete;
  C10dConnection& operator=(const C10dConnection&) = delete;
  virtual ~C10dConnection() = default;

  virtual std::string name() const = 0;
  /// Whether the backend's reduce-scatter costs less than an all-reduce.
  virtual bool has_reduce_scatter() const = 0;

  /// As `Transport::waited`.
  virtual Clock::duration waited() const { return {}; }
  /// As `Transport::checked_barrier`.
  virtual void checked_barrier(Fingerprint fingerprint) = 0;
  /// Runs one collective. On return the host may use the results or, on a GPU, the current stream.
  virtual void run(Start start) = 0;
};

}  // namespace shardwise::detail
