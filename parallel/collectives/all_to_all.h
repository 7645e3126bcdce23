#pragma once

#include "parallel/groups/communicator.h"
#include "shardwise/parallel/partition.h"

namespace shardwise::detail {

/// An all-to-all with all lengths known: what this rank sends to, and receives from, each rank.
struct AllToAllPlan {
  int64_t split_dim;
  int64_t join_dim;
  Partition sent;
  Partition received;
  /// The most that any rank sends to any other: its lengths along the one or two dims, multiplied.
  int64_t longest;

  AllToAllPlan reversed() const { return {join_dim, split_dim, received, sent, longest}; }
};
AllToAllPlan plan_all_to_all(CallContext& call, const at::Tensor& x, int64_t split_dim,
                             int64_t join_dim, const OptionalPartition& split,
                             const OptionalPartition& joined);
at::Tensor all_to_all(CallContext& call, const at::Tensor& x, const AllToAllPlan& plan);

/// For ranks that each divide `x` in their own way, as `sent` says.
AllToAllPlan plan_uneven_all_to_all(CallContext& call, const at::Tensor& x, int64_t dim,
                                    const Partition& sent);
/// The same, as a call of its own.
AllToAllPlan plan_uneven_all_to_all(const at::Tensor& x, int64_t dim, const Partition& sent,
                                    const Group& group);
/// Runs a plan. It is differentiable.
at::Tensor all_to_all_with_grad(const at::Tensor& x, AllToAllPlan plan, const Group& group);

}  // namespace shardwise::detail
