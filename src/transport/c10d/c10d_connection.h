#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <functional>
#include <string>

#include "transport/liveness/deadline.h"
#include "transport/liveness/peer_failure.h"

namespace shardwise::detail {

/// A `c10d::Backend` with what c10d leaves to its caller: when to connect, how to compare calls,
/// and how to wait so that a failure becomes a `Stall`.
class Link {
 public:
  /// Starts one collective. It must own its tensors, since it may outlive a failed call.
  using Start = std::function<c10::intrusive_ptr<c10d::Work>(c10d::Backend&)>;

  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  virtual std::string name() const = 0;
  /// Whether the backend's reduce-scatter costs less than an all-reduce.
  virtual bool has_reduce_scatter() const = 0;

  /// As `Transport::waited`.
  virtual Clock::duration waited() const { return {}; }
  /// As `Transport::meet`.
  virtual void meet(Digest digest) = 0;
  /// On return the results may be used: by the host, or on a GPU by the current stream.
  virtual void run(Start start) = 0;
};

}  // namespace shardwise::detail
