// all_to_all, in two steps: the ranks work out every length, and then the data moves. Backward
// reverses the plan, so it does not have to all-gather the lengths again.

#include "parallel/collectives/all_to_all.h"

#include "memory/pooled_tensor.h"
#include "parallel/collectives/call_steps.h"
#include "parallel/collectives/windows.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {

using at::Tensor;

namespace detail {
namespace {

Tensor plan_and_run(CallContext& call, const Tensor& x, int64_t split_dim, int64_t join_dim,
                    const OptionalPartition& split, const OptionalPartition& joined) {
  return all_to_all(call, x, plan_all_to_all(call, x, split_dim, join_dim, split, joined));
}

}  // namespace

AllToAllPlan plan_all_to_all(CallContext& call, const Tensor& x, int64_t split_dim,
                             int64_t join_dim, const OptionalPartition& split,
                             const OptionalPartition& joined) {
  join_dim = describe_shard(call, x, join_dim);
  split_dim = wrap_dim(split_dim, x.sizes());
  call.signature.dims = {split_dim, join_dim};
  Partition sent = partition_to_split(split, x.size(split_dim), call.size());
  if (split) describe_partition(call, sent);
  Partition lengths = partition_to_join(call, joined, x.size(join_dim));
  if (split_dim != join_dim) {
    const int64_t longest = std::ranges::max(sent.sizes()) * std::ranges::max(lengths.sizes());
    return {split_dim, join_dim, std::move(sent), std::move(lengths), longest};
  }

  // When both dimensions are the same, each rank splits its own length. The resulting sizes
  // differ by rank, so the all-to-all cannot compare them. Compare the partitions that they
  // come from here.
  if (joined) {
    describe_partition(call, lengths);
    call.host().checked_barrier(call.fingerprint());
  }
  std::vector<int64_t> received;
  int64_t longest = 0;
  for (const int64_t length : lengths.sizes()) {
    const Partition theirs = partition_to_split(split, length, call.size());
    received.push_back(theirs.size(call.rank()));
    longest = std::max(longest, std::ranges::max(theirs.sizes()));
  }
  return {split_dim, join_dim, std::move(sent), Partition::from_sizes(std::move(received)),
          longest};
}

AllToAllPlan plan_uneven_all_to_all(CallContext& call, const Tensor& x, int64_t dim,
                                    const Partition& sent) {
  dim = describe_shard(call, x, dim);
  const int size = call.size();
  partition_to_split(sent, x.size(dim), size);
  const auto all = gather_numbers(call, sent.sizes(), std::vector<int64_t>(size, size));
  std::vector<int64_t> received(size);
  for (int from = 0; from < size; ++from) received[from] = all[from * size + call.rank()];
  return {dim, dim, sent, Partition::from_sizes(std::move(received)), std::ranges::max(all)};
}

AllToAllPlan plan_uneven_all_to_all(const Tensor& x, int64_t dim, const Partition& sent,
                                    const Group& group) {
  return group.communicator().run("all_to_all", 0, [&](CallContext& call) {
    return plan_uneven_all_to_all(call, x, dim, sent);
  });
}

Tensor all_to_all(CallContext& call, const Tensor& x, const AllToAllPlan& plan) {
  describe_shard(call, x, plan.join_dim);
  call.signature.dims = {plan.split_dim, plan.join_dim};
  call.signature.lengths.clear();
  if (plan.split_dim != plan.join_dim) {
    describe_partition(call, plan.sent);
    describe_partition(call, plan.received);
  }
  auto shape = with_length(x.sizes(), plan.split_dim, plan.sent.size(call.rank()));
  shape[plan.join_dim] = plan.received.total();
  const int64_t longest =
      values_with_length(with_length(shape, plan.split_dim, 1), plan.join_dim, plan.longest);
  if (needs_windows(call, x, longest * call.size())) {
    Tensor out = new_result(x, shape, format_of(x));
    all_to_all_in_windows(call, x.split_with_sizes(plan.sent.sizes(), plan.split_dim),
                          out.split_with_sizes(plan.received.sizes(), plan.join_dim), longest);
    return out;
  }
  const Tensor out = new_like(x, shape);
  call.transport_for(x).all_to_all(call.fingerprint(), dense(x),
                                   {plan.split_dim, plan.sent.sizes()}, out,
                                   {plan.join_dim, plan.received.sizes()});
  return in_format(out, format_of(x));
}

}  // namespace detail

Tensor all_to_all(const Tensor& x, int64_t split_dim, int64_t join_dim, const Group& group,
                  const OptionalPartition& split, const OptionalPartition& joined) {
  return detail::run_sync("all_to_all", group, detail::plan_and_run, x, split_dim, join_dim, split,
                          joined);
}

Pending<> all_to_all_async(const Tensor& x, int64_t split_dim, int64_t join_dim, const Group& group,
                           const OptionalPartition& split, const OptionalPartition& joined) {
  return detail::run_async("all_to_all", group, detail::plan_and_run, x, split_dim, join_dim, split,
                           joined);
}

Received all_to_all_uneven(const Tensor& x, int64_t dim, const Partition& sent,
                           const Group& group) {
  return group.communicator().run(
      "all_to_all_uneven", detail::value_bytes(x), [&](detail::CallContext& call) {
        const auto plan = detail::plan_uneven_all_to_all(call, x, dim, sent);
        return Received{detail::all_to_all(call, x, plan), plan.received};
      });
}

}  // namespace shardwise
