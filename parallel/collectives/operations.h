#pragma once

#include "parallel/groups/communicator.h"
#include "shardwise/parallel/partition.h"

// The body of each collective, shared by its sync, async and differentiable forms. Each checks its
// arguments, describes the call, and brings tensors to and from the form that transports take.
// Tensors travel in row-major order whatever their strides, so ranks need not agree on those.
namespace shardwise::detail {

Partition lengths_of(CallContext& call, const at::Tensor& x, int64_t dim);

at::Tensor all_reduce(CallContext& call, const at::Tensor& x, ReduceOp op);
at::Tensor all_reduce_(CallContext& call, const at::Tensor& x, ReduceOp op);
at::Tensor reduce(CallContext& call, const at::Tensor& x, int root, ReduceOp op);
at::Tensor reduce_scatter(CallContext& call, const at::Tensor& x, int64_t dim, ReduceOp op,
                          const OptionalPartition& partition);

at::Tensor all_gather(CallContext& call, const at::Tensor& x, int64_t dim,
                      const OptionalPartition& partition);
std::vector<at::Tensor> all_gather_list(CallContext& call, const at::Tensor& x);
at::Tensor gather(CallContext& call, const at::Tensor& x, int64_t dim, int root,
                  const OptionalPartition& partition);
at::Tensor broadcast_(CallContext& call, const at::Tensor& x, int root);
at::Tensor scatter(CallContext& call, const at::Tensor& x, int64_t dim, int root,
                   const OptionalPartition& partition);

/// An all-to-all with all lengths known: what this rank sends to, and receives from, each rank.
struct AllToAllPlan {
  int64_t split_dim;
  int64_t join_dim;
  Partition sent;
  Partition received;

  AllToAllPlan reversed() const { return {join_dim, split_dim, received, sent}; }
};
AllToAllPlan plan_all_to_all(CallContext& call, const at::Tensor& x, int64_t split_dim,
                             int64_t join_dim, const OptionalPartition& split,
                             const OptionalPartition& joined);
at::Tensor all_to_all(CallContext& call, const at::Tensor& x, const AllToAllPlan& plan);

}  // namespace shardwise::detail
