#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <map>
#include <string>
#include <vector>

#include "shardwise/parallel/group.h"
#include "shardwise/parallel/partition.h"
#include "shardwise/parallel/pending.h"
#include "shardwise/parallel/reduce_op.h"

/// Collectives that autograd does not see; primitives.h has the differentiable ones. They return
/// new, detached tensors, even in a group of one, and only those with a trailing underscore change
/// their input. They accept any strides and dtype, channels-last input gives channels-last output,
/// and negative dims count from the end. `root` is a rank within the group.
///
/// A group's calls, `_async` or not, run in the order in which they were made. Do not change an
/// `_async` call's input until `wait()`, which is also where its errors are thrown.
namespace shardwise {

/// The reduction of every rank's `x`. The result is bitwise identical on all ranks.
at::Tensor all_reduce(const at::Tensor& x, const Group& group, ReduceOp op = ReduceOp::Sum);
/// `all_reduce` into `x`, which it returns.
at::Tensor all_reduce_(const at::Tensor& x, const Group& group, ReduceOp op = ReduceOp::Sum);

/// Every rank's `x`, concatenated along `dim`. The lengths along `dim` may differ.
at::Tensor all_gather(const at::Tensor& x, int64_t dim, const Group& group,
                      const OptionalPartition& partition = {});
/// Every rank's `x`, in rank order. The shapes may differ.
std::vector<at::Tensor> all_gather_list(const at::Tensor& x, const Group& group);

/// This rank's slice, along `dim`, of the sum of every rank's `x`.
at::Tensor reduce_scatter(const at::Tensor& x, int64_t dim, const Group& group,
                          const OptionalPartition& partition = {});
/// The same, with another reduction.
at::Tensor reduce_scatter(const at::Tensor& x, int64_t dim, const Group& group, ReduceOp op,
                          const OptionalPartition& partition = {});

/// Splits `x` along `split_dim`, sends slice r to rank r, and concatenates the received slices
/// along `join_dim`. `split` gives the slices' lengths. `joined` gives the length of each rank's
/// `x` along `join_dim`; without it, the ranks first all-gather those lengths.
at::Tensor all_to_all(const at::Tensor& x, int64_t split_dim, int64_t join_dim, const Group& group,
                      const OptionalPartition& split = {}, const OptionalPartition& joined = {});

/// What `all_to_all_uneven` returns.
struct Received {
  at::Tensor values;    ///< The slices that have arrived, concatenated in rank order.
  Partition partition;  ///< The length of each sender's slice.
};
/// Sends slice r of `x` along `dim` to rank r. `sent` gives the lengths of this rank's slices, and
/// may differ between the ranks.
Received all_to_all_uneven(const at::Tensor& x, int64_t dim, const Partition& sent,
                           const Group& group);

/// Sends `x` to the group's rank `to`, and waits until that rank has called `recv`. The two ranks
/// make their calls with each other in the same order, and the group's other ranks take no part.
void send(const at::Tensor& x, int to, const Group& group);
/// The tensor that the group's rank `from` sends, with its dtype and shape. One from a GPU arrives
/// on this rank's GPU.
at::Tensor recv(int from, const Group& group);
/// Sends `x` to `peer`, and returns the tensor that `peer` sends by the same call.
at::Tensor send_recv(const at::Tensor& x, int peer, const Group& group);
/// Rank r gets the `x` of rank r - `offset`, round the ring. All ranks call it. The shapes and
/// dtypes may differ.
at::Tensor shift(const at::Tensor& x, int offset, const Group& group);

/// Overwrites `x` with the root's, and returns it.
at::Tensor broadcast_(const at::Tensor& x, int root, const Group& group);
/// The reduction on the root, and an undefined tensor on the other ranks.
at::Tensor reduce(const at::Tensor& x, int root, const Group& group, ReduceOp op = ReduceOp::Sum);
/// This rank's slice of the root's `x`. The other ranks' `x` is ignored and may be undefined.
at::Tensor scatter(const at::Tensor& x, int64_t dim, int root, const Group& group,
                   const OptionalPartition& partition = {});
/// Every rank's `x` concatenated on the root, and an undefined tensor on the other ranks.
at::Tensor gather(const at::Tensor& x, int64_t dim, int root, const Group& group,
                  const OptionalPartition& partition = {});

/// Returns once every rank has called it. It does not wait for a GPU.
void barrier(const Group& group);
/// Every rank's value, in rank order: anything that `torch::pickle_save` takes.
std::vector<c10::IValue> all_gather_object(const c10::IValue& value, const Group& group);
/// Each entry's mean over the ranks, in one all-reduce. Integer and bool entries become float64.
std::map<std::string, at::Tensor> reduce_dict(const std::map<std::string, at::Tensor>& values,
                                              const Group& group);

/// `all_reduce` in the background.
Pending<> all_reduce_async(const at::Tensor& x, const Group& group, ReduceOp op = ReduceOp::Sum);
/// `all_reduce_` in the background.
Pending<> all_reduce_async_(const at::Tensor& x, const Group& group, ReduceOp op = ReduceOp::Sum);
/// `all_gather` in the background.
Pending<> all_gather_async(const at::Tensor& x, int64_t dim, const Group& group,
                           const OptionalPartition& partition = {});
/// `all_gather_list` in the background.
Pending<std::vector<at::Tensor>> all_gather_list_async(const at::Tensor& x, const Group& group);
/// `reduce_scatter` in the background.
Pending<> reduce_scatter_async(const at::Tensor& x, int64_t dim, const Group& group,
                               const OptionalPartition& partition = {});
/// The same, with another reduction.
Pending<> reduce_scatter_async(const at::Tensor& x, int64_t dim, const Group& group, ReduceOp op,
                               const OptionalPartition& partition = {});
/// `all_to_all` in the background.
Pending<> all_to_all_async(const at::Tensor& x, int64_t split_dim, int64_t join_dim,
                           const Group& group, const OptionalPartition& split = {},
                           const OptionalPartition& joined = {});
/// `broadcast_` in the background.
Pending<> broadcast_async_(const at::Tensor& x, int root, const Group& group);
/// `reduce` in the background.
Pending<> reduce_async(const at::Tensor& x, int root, const Group& group,
                       ReduceOp op = ReduceOp::Sum);
/// `scatter` in the background.
Pending<> scatter_async(const at::Tensor& x, int64_t dim, int root, const Group& group,
                        const OptionalPartition& partition = {});
/// `gather` in the background.
Pending<> gather_async(const at::Tensor& x, int64_t dim, int root, const Group& group,
                       const OptionalPartition& partition = {});

}  // namespace shardwise
