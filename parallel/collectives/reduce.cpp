// all_reduce, reduce_scatter and reduce. A reduce is a reduce-scatter in which the root's shard is
// the whole tensor.

#include "parallel/collectives/reduce.h"

#include "memory/pooled_tensor.h"
#include "parallel/collectives/call_steps.h"
#include "parallel/collectives/windows.h"
#include "parallel/collectives/wire_format.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {

using at::Tensor;

namespace detail {
namespace {

WireFormat describe_reduction(CallContext& call, const Tensor& x, ReduceOp op) {
  describe(call, x);
  call.signature.op = op;
  return {x.scalar_type(), op};
}

Tensor reduce_part(CallContext& call, const WireFormat& wire, const Tensor& x, SplitSizes split) {
  const Tensor in = wire.encode(x);
  const Tensor out = new_like(in, with_length(in.sizes(), split.dim, split.sizes[call.rank()]));
  call.transport_for(in).reduce_scatter(call.fingerprint(), in, split, out, wire.op());
  return wire.decode(out);
}

Tensor all_reduce(CallContext& call, const Tensor& x, ReduceOp op) {
  const WireFormat wire = describe_reduction(call, x, op);
  if (needs_windows(call, x, x.numel(), &wire, /*is_all_reduce=*/true)) {
    Tensor out = new_result(x, x.sizes(), format_of(x));
    all_reduce_in_windows(call, wire, x, out);
    return out;
  }
  const Tensor in = wire.encode(dense(x));
  const Tensor out = new_like(in, in.sizes());
  call.transport_for(in).all_reduce(call.fingerprint(), in, out, wire.op());
  return in_format(wire.decode(out), format_of(x));
}

Tensor reduce(CallContext& call, const Tensor& x, int root, ReduceOp op) {
  const WireFormat wire = describe_reduction(call, x, op);
  describe_root(call, root);
  if (needs_windows(call, x, x.numel(), &wire)) {
    Parts parts(call.size(), new_like(x, {0}));
    const Tensor out = call.rank() == root ? new_result(x, x.sizes(), format_of(x)) : parts[0];
    parts[root] = x;
    reduce_scatter_in_windows(call, wire, parts, out);
    return call.rank() == root ? out : Tensor();
  }
  const auto lengths = root_only_lengths(root, x.numel(), call.size());
  const Tensor out = reduce_part(call, wire, dense(x).view(-1), {0, lengths});
  return call.rank() == root ? in_format(out.view(x.sizes()).detach(), format_of(x)) : Tensor();
}

Tensor reduce_scatter(CallContext& call, const Tensor& x, int64_t dim, ReduceOp op,
                      const OptionalPartition& partition) {
  const WireFormat wire = describe_reduction(call, x, op);
  dim = wrap_dim(dim, x.sizes());
  call.signature.dims = {dim};
  const Partition parts = partition_to_split(partition, x.size(dim), call.size());
  describe_partition(call, parts);
  if (needs_windows(call, x, x.numel(), &wire)) {
    Tensor out = new_result(x, with_length(x.sizes(), dim, parts.size(call.rank())), format_of(x));
    reduce_scatter_in_windows(call, wire, x.split_with_sizes(parts.sizes(), dim), out);
    return out;
  }
  return in_format(reduce_part(call, wire, dense(x), {dim, parts.sizes()}), format_of(x));
}

}  // namespace

Tensor all_reduce_(CallContext& call, const Tensor& x, ReduceOp op) {
  const WireFormat wire = describe_reduction(call, x, op);
  check_writable(x);
  if (needs_windows(call, x, x.numel(), &wire, /*is_all_reduce=*/true)) {
    all_reduce_in_windows(call, wire, x, x);
    return write_back(x, x);
  }
  const Tensor values = wire.encode(dense(x));
  call.transport_for(values).all_reduce(call.fingerprint(), values, values, wire.op());
  return write_back(x, wire.decode(values));
}

std::shared_ptr<Work> start_all_reduce_(const Tensor& x, const Group& group, ReduceOp op) {
  return group.communicator().start("all_reduce", x, [x, op](CallContext& call) {
    return Work::Tensors{all_reduce_(call, x, op)};
  });
}

}  // namespace detail

Tensor all_reduce(const Tensor& x, const Group& group, ReduceOp op) {
  return detail::run_sync("all_reduce", group, detail::all_reduce, x, op);
}

Pending<> all_reduce_async(const Tensor& x, const Group& group, ReduceOp op) {
  return detail::run_async("all_reduce", group, detail::all_reduce, x, op);
}

Tensor all_reduce_(const Tensor& x, const Group& group, ReduceOp op) {
  return detail::run_sync("all_reduce", group, detail::all_reduce_, x, op);
}

Pending<> all_reduce_async_(const Tensor& x, const Group& group, ReduceOp op) {
  return detail::run_async("all_reduce", group, detail::all_reduce_, x, op);
}

Tensor reduce_scatter(const Tensor& x, int64_t dim, const Group& group,
                      const OptionalPartition& partition) {
  return reduce_scatter(x, dim, group, ReduceOp::Sum, partition);
}

Tensor reduce_scatter(const Tensor& x, int64_t dim, const Group& group, ReduceOp op,
                      const OptionalPartition& partition) {
  return detail::run_sync("reduce_scatter", group, detail::reduce_scatter, x, dim, op, partition);
}

Pending<> reduce_scatter_async(const Tensor& x, int64_t dim, const Group& group,
                               const OptionalPartition& partition) {
  return reduce_scatter_async(x, dim, group, ReduceOp::Sum, partition);
}

Pending<> reduce_scatter_async(const Tensor& x, int64_t dim, const Group& group, ReduceOp op,
                               const OptionalPartition& partition) {
  return detail::run_async("reduce_scatter", group, detail::reduce_scatter, x, dim, op, partition);
}

Tensor reduce(const Tensor& x, int root, const Group& group, ReduceOp op) {
  return detail::run_sync("reduce", group, detail::reduce, x, root, op);
}

Pending<> reduce_async(const Tensor& x, int root, const Group& group, ReduceOp op) {
  return detail::run_async("reduce", group, detail::reduce, x, root, op);
}

}  // namespace shardwise
