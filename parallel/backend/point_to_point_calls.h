#pragma once

#include "parallel/backend/process_group.h"

namespace shardwise::detail {

/// A process group's sends and receives. They go through Gloo, because they have tags, may come in
/// any order, and must not block when they are started. It is thread-safe.
class PointToPointCalls {
 public:
  static constexpr int kAnySource = -1;

  PointToPointCalls(const GroupConnections& group, ErrorHook on_error);

  /// `type` is `SEND`, `RECV` or `RECVANYSOURCE`.
  c10::intrusive_ptr<c10d::Work> start(c10d::OpType type, const std::vector<at::Tensor>& tensors,
                                       int peer, int tag, std::chrono::milliseconds timeout) const;

 private:
  struct Shared;
  class Transfer;

  std::shared_ptr<Shared> shared_;
};

}  // namespace shardwise::detail
