#include "shardwise/parallel/collectives.h"

#include "parallel/collectives/operations.h"

namespace shardwise {
namespace {

using at::Tensor;
using detail::CallContext;

/// Runs `operation(exchange, x, arguments...)` now.
template <typename Operation, typename... Arguments>
auto run_sync(std::string_view name, const Group& group, Operation operation, const Tensor& x,
              const Arguments&... arguments) {
  return group.communicator().run(name, detail::value_bytes(x), [&](CallContext& call) {
    return operation(call, x, arguments...);
  });
}

/// Queues `operation(exchange, x, arguments...)`.
template <typename Operation, typename... Arguments>
auto run_async(std::string_view name, const Group& group, Operation operation, const Tensor& x,
               const Arguments&... arguments) {
  using Result = std::invoke_result_t<Operation, CallContext&, Tensor, Arguments...>;
  // A graph may hold the group, whose last owner must not be its own thread.
  const Tensor input = x.defined() && x.requires_grad() ? x.detach() : x;
  return Pending<Result>(group.communicator().start(name, input, [=](CallContext& call) {
    return std::vector<Tensor>{operation(call, input, arguments...)};
  }));
}

Tensor plan_and_run(CallContext& call, const Tensor& x, int64_t split_dim, int64_t join_dim,
                    const OptionalPartition& split, const OptionalPartition& joined) {
  return detail::all_to_all(call, x,
                            detail::plan_all_to_all(call, x, split_dim, join_dim, split, joined));
}

}  // namespace

Tensor all_reduce(const Tensor& x, const Group& group, ReduceOp op) {
  return run_sync("all_reduce", group, detail::all_reduce, x, op);
}
Pending<> all_reduce_async(const Tensor& x, const Group& group, ReduceOp op) {
  return run_async("all_reduce", group, detail::all_reduce, x, op);
}

Tensor all_reduce_(const Tensor& x, const Group& group, ReduceOp op) {
  return run_sync("all_reduce", group, detail::all_reduce_, x, op);
}
Pending<> all_reduce_async_(const Tensor& x, const Group& group, ReduceOp op) {
  return run_async("all_reduce", group, detail::all_reduce_, x, op);
}

Tensor all_gather(const Tensor& x, int64_t dim, const Group& group,
                  const OptionalPartition& partition) {
  return run_sync("all_gather", group, detail::all_gather, x, dim, partition);
}
Pending<> all_gather_async(const Tensor& x, int64_t dim, const Group& group,
                           const OptionalPartition& partition) {
  return run_async("all_gather", group, detail::all_gather, x, dim, partition);
}

std::vector<Tensor> all_gather_list(const Tensor& x, const Group& group) {
  return run_sync("all_gather_list", group, detail::all_gather_list, x);
}
Pending<std::vector<Tensor>> all_gather_list_async(const Tensor& x, const Group& group) {
  return run_async("all_gather_list", group, detail::all_gather_list, x);
}

Tensor reduce_scatter(const Tensor& x, int64_t dim, const Group& group,
                      const OptionalPartition& partition) {
  return reduce_scatter(x, dim, group, ReduceOp::Sum, partition);
}
Tensor reduce_scatter(const Tensor& x, int64_t dim, const Group& group, ReduceOp op,
                      const OptionalPartition& partition) {
  return run_sync("reduce_scatter", group, detail::reduce_scatter, x, dim, op, partition);
}
Pending<> reduce_scatter_async(const Tensor& x, int64_t dim, const Group& group,
                               const OptionalPartition& partition) {
  return reduce_scatter_async(x, dim, group, ReduceOp::Sum, partition);
}
Pending<> reduce_scatter_async(const Tensor& x, int64_t dim, const Group& group, ReduceOp op,
                               const OptionalPartition& partition) {
  return run_async("reduce_scatter", group, detail::reduce_scatter, x, dim, op, partition);
}

Tensor all_to_all(const Tensor& x, int64_t split_dim, int64_t join_dim, const Group& group,
                  const OptionalPartition& split, const OptionalPartition& joined) {
  return run_sync("all_to_all", group, plan_and_run, x, split_dim, join_dim, split, joined);
}
Pending<> all_to_all_async(const Tensor& x, int64_t split_dim, int64_t join_dim, const Group& group,
                           const OptionalPartition& split, const OptionalPartition& joined) {
  return run_async("all_to_all", group, plan_and_run, x, split_dim, join_dim, split, joined);
}

Tensor broadcast_(const Tensor& x, int root, const Group& group) {
  return run_sync("broadcast", group, detail::broadcast_, x, root);
}
Pending<> broadcast_async_(const Tensor& x, int root, const Group& group) {
  return run_async("broadcast", group, detail::broadcast_, x, root);
}

Tensor reduce(const Tensor& x, int root, const Group& group, ReduceOp op) {
  return run_sync("reduce", group, detail::reduce, x, root, op);
}
Pending<> reduce_async(const Tensor& x, int root, const Group& group, ReduceOp op) {
  return run_async("reduce", group, detail::reduce, x, root, op);
}

Tensor scatter(const Tensor& x, int64_t dim, int root, const Group& group,
               const OptionalPartition& partition) {
  return run_sync("scatter", group, detail::scatter, x, dim, root, partition);
}
Pending<> scatter_async(const Tensor& x, int64_t dim, int root, const Group& group,
                        const OptionalPartition& partition) {
  return run_async("scatter", group, detail::scatter, group.rank() == root ? x : Tensor(), dim,
                   root, partition);
}

Tensor gather(const Tensor& x, int64_t dim, int root, const Group& group,
              const OptionalPartition& partition) {
  return run_sync("gather", group, detail::gather, x, dim, root, partition);
}
Pending<> gather_async(const Tensor& x, int64_t dim, int root, const Group& group,
                       const OptionalPartition& partition) {
  return run_async("gather", group, detail::gather, x, dim, root, partition);
}

void barrier(const Group& group) {
  group.communicator().run(
      "barrier", 0, [](CallContext& call) { call.host().checked_barrier(call.fingerprint()); });
}

}  // namespace shardwise
