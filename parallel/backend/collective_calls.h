#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "parallel/groups/communicator.h"
#include "transport/c10d/c10d_connection.h"

// c10d's collectives. They write into the caller's tensors, which may have any strides. The ranks
// compare dtypes and numbers of values but not shapes, because Gloo lets shapes differ.
namespace shardwise::detail {

using Tensors = std::vector<at::Tensor>;

/// As `check_tensor`, for the only device that the backend takes.
void check_cpu_tensor(const at::Tensor& x);

class CollectiveCall {
 public:
  /// `gloo` is null in a group of one.
  CollectiveCall(CallContext& call, C10dConnection* gloo) : call_(call), gloo_(gloo) {}

  using Op = c10d::ReduceOp::RedOpType;

  /// For the coalesced calls, which are made of one call for each tensor.
  void begin_part(size_t part, size_t parts);

  void barrier();
  void broadcast(const at::Tensor& x, int64_t root);
  void all_reduce(const at::Tensor& x, Op op);
  void reduce(const at::Tensor& x, int64_t root, Op op);

  // A list has one tensor for each rank. Those of `gather` and `scatter` are read only on the root.
  void all_gather(const Tensors& out, const at::Tensor& in);
  void gather(const Tensors& out, const at::Tensor& in, int64_t root);
  void scatter(const at::Tensor& out, const Tensors& in, int64_t root);
  void reduce_scatter(const at::Tensor& out, const Tensors& in, Op op);
  void all_to_all(const Tensors& out, const Tensors& in);

  // Here the ranks' parts lie one after another in a tensor, and may include the other tensor.
  void all_gather_flat(const at::Tensor& out, const at::Tensor& in);
  void reduce_scatter_flat(const at::Tensor& out, const at::Tensor& in, Op op);
  /// The splits count rows. An empty one means equal parts.
  void all_to_all_flat(const at::Tensor& out, const at::Tensor& in, at::IntArrayRef out_split,
                       at::IntArrayRef in_split);

  /// Compares the ranks' `what` and the shapes of `tensors`, and then leaves the call to Gloo.
  void on_gloo(const std::string& what, const Tensors& tensors, C10dConnection::Start start);

 private:
  void describe_values(const at::Tensor& x);
  /// Returns each tensor's number of values.
  std::vector<int64_t> check_list(const Tensors& list, const at::Tensor& like) const;
  /// The same, for lengths that all ranks must agree on. This rank's must be that of `own`.
  std::vector<int64_t> describe_list(const Tensors& list, const at::Tensor& own);
  void describe_rooted(const at::Tensor& own, const Tensors& list, int64_t root);
  /// Empty for a bitwise operation.
  std::optional<ReduceOp> describe_op(const at::Tensor& x, Op op);
  /// The result, as a flat tensor, of reducing all of `parts` one after another.
  at::Tensor reduce_bitwise(const Tensors& parts, Op op);
  /// Checks that each rank expects what the others send. Returns the longest part of any rank.
  int64_t agree_on_parts(const std::vector<int64_t>& sent, const std::vector<int64_t>& expected);
  /// A list that is empty but for `x` at `root`.
  Tensors only_at(int64_t root, const at::Tensor& x) const;

  CallContext& call_;
  C10dConnection* gloo_;
};

}  // namespace shardwise::detail
