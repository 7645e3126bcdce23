#pragma once

#include "parallel/groups/communicator.h"
#include "shardwise/parallel/partition.h"

// The body of each collective, shared by its sync, async and differentiable forms. Each checks its
// arguments, describes the call, and brings tensors to and from the form that transports take.
// Tensors travel in row-major order whatever their strides, so ranks need not agree on those.
namespace shardwise::detail {

Partition lengths_of(Exchange& exchange, const at::Tensor& x, int64_t dim);

at::Tensor all_reduce(Exchange& exchange, const at::Tensor& x, ReduceOp op);
at::Tensor all_reduce_(Exchange& exchange, const at::Tensor& x, ReduceOp op);
at::Tensor reduce(Exchange& exchange, const at::Tensor& x, int root, ReduceOp op);
at::Tensor reduce_scatter(Exchange& exchange, const at::Tensor& x, int64_t dim, ReduceOp op,
                          const OptionalPartition& partition);

at::Tensor all_gather(Exchange& exchange, const at::Tensor& x, int64_t dim,
                      const OptionalPartition& partition);
std::vector<at::Tensor> all_gather_list(Exchange& exchange, const at::Tensor& x);
at::Tensor gather(Exchange& exchange, const at::Tensor& x, int64_t dim, int root,
                  const OptionalPartition& partition);
at::Tensor broadcast_(Exchange& exchange, const at::Tensor& x, int root);
at::Tensor scatter(Exchange& exchange, const at::Tensor& x, int64_t dim, int root,
                   const OptionalPartition& partition);

/// An all-to-all with all lengths known: what this rank sends to, and receives from, each rank.
struct Resplit {
  int64_t split_dim;
  int64_t join_dim;
  Partition sent;
  Partition received;

  Resplit reversed() const { return {join_dim, split_dim, received, sent}; }
};
Resplit plan_resplit(Exchange& exchange, const at::Tensor& x, int64_t split_dim, int64_t join_dim,
                     const OptionalPartition& split, const OptionalPartition& joined);
at::Tensor all_to_all(Exchange& exchange, const at::Tensor& x, const Resplit& plan);

}  // namespace shardwise::detail
