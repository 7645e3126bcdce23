// all_gather, all_gather_list and gather. A gather is an all-to-all where only the root receives.

#include "parallel/collectives/gather.h"

#include <c10/util/accumulate.h>

#include "memory/pooled_tensor.h"
#include "parallel/collectives/call_steps.h"
#include "parallel/collectives/windows.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {

using at::Tensor;

namespace detail {
namespace {

Tensor all_gather(CallContext& call, const Tensor& x, int64_t dim,
                  const OptionalPartition& partition) {
  dim = describe_shard(call, x, dim);
  const Partition parts = partition_to_join(call, partition, x.size(dim));
  describe_partition(call, parts);
  const auto shape = with_length(x.sizes(), dim, parts.total());
  if (needs_windows(call, x, c10::multiply_integers(shape))) {
    Tensor out = new_result(x, shape, format_of(x));
    all_gather_in_windows(call, x, out.split_with_sizes(parts.sizes(), dim));
    return out;
  }
  const Tensor out = new_like(x, shape);
  call.transport_for(x).all_gather(call.fingerprint(), dense(x), out, {dim, parts.sizes()});
  return in_format(out, format_of(x));
}

Tensor all_gather_in_place(CallContext& call, const Tensor& x, int64_t dim,
                           const Partition& parts) {
  describe(call, x);
  check_writable(x);
  call.signature.dims = {dim};
  describe_partition(call, parts);
  if (needs_windows(call, x, x.numel())) {
    const Parts all = x.split_with_sizes(parts.sizes(), dim);
    all_gather_in_windows(call, all[call.rank()], all);
    return write_back(x, x);
  }
  const Tensor out = dense(x);
  const Tensor own = out.narrow(dim, parts.offset(call.rank()), parts.size(call.rank()));
  Transport& transport = call.transport_for(x);
  const Tensor in =
      transport.gathers_in_place() ? dense(own) : own.clone(at::MemoryFormat::Contiguous);
  transport.all_gather(call.fingerprint(), in, out, {dim, parts.sizes()});
  return write_back(x, out);
}

Tensor gather(CallContext& call, const Tensor& x, int64_t dim, int root,
              const OptionalPartition& partition) {
  dim = describe_shard(call, x, dim);
  describe_root(call, root);
  const Partition parts = partition_to_join(call, partition, x.size(dim));
  describe_partition(call, parts);
  const bool is_root = call.rank() == root;
  const auto sent = root_only_lengths(root, x.size(dim), call.size());
  const auto received = is_root ? parts.sizes() : std::vector<int64_t>(call.size());
  const auto shape = with_length(x.sizes(), dim, is_root ? parts.total() : 0);
  if (needs_windows(call, x, values_with_length(x.sizes(), dim, parts.total()))) {
    const Tensor out = new_result(x, shape, format_of(x));
    all_to_all_in_windows(call, x.split_with_sizes(sent, dim), out.split_with_sizes(received, dim),
                          values_with_length(x.sizes(), dim, std::ranges::max(parts.sizes())));
    return is_root ? out : Tensor();
  }
  const Tensor out = new_like(x, shape);
  call.transport_for(x).all_to_all(call.fingerprint(), dense(x), {dim, sent}, out, {dim, received});
  return is_root ? in_format(out, format_of(x)) : Tensor();
}

}  // namespace

std::vector<Tensor> all_gather_list(CallContext& call, const Tensor& x) {
  describe(call, x);
  call.signature.shape.reset();
  const auto dims = gather_number(call, x.dim());
  const auto numbers = gather_numbers(call, x.sizes(), dims);
  std::vector<at::IntArrayRef> shapes;
  std::vector<int64_t> counts;
  size_t offset = 0;
  for (const int64_t count : dims) {
    shapes.push_back(at::IntArrayRef(numbers).slice(offset, count));
    counts.push_back(c10::multiply_integers(shapes.back()));
    offset += count;
  }

  const auto format = [&](size_t rank) {
    return dims[rank] == x.dim() ? format_of(x) : at::MemoryFormat::Contiguous;
  };
  if (is_large(x, c10::sum_integers(counts))) {
    Parts parts;
    for (const auto shape : shapes) parts.push_back(new_result(x, shape, format(parts.size())));
    all_gather_in_windows(call, x, parts);
    return parts;
  }
  const Tensor flat = new_like(x, {c10::sum_integers(counts)});
  call.transport_for(x).all_gather(call.fingerprint(), dense(x).view(-1), flat, {0, counts});
  std::vector<Tensor> parts = flat.split_with_sizes(counts);
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    parts[rank] = parts[rank].view(shapes[rank]).clone(format(rank));
  }
  return parts;
}

void all_gather_(const Tensor& x, int64_t dim, const Group& group, const Partition& partition) {
  run_sync("all_gather", group, all_gather_in_place, x, dim, partition);
}

}  // namespace detail

Tensor all_gather(const Tensor& x, int64_t dim, const Group& group,
                  const OptionalPartition& partition) {
  return detail::run_sync("all_gather", group, detail::all_gather, x, dim, partition);
}

Pending<> all_gather_async(const Tensor& x, int64_t dim, const Group& group,
                           const OptionalPartition& partition) {
  return detail::run_async("all_gather", group, detail::all_gather, x, dim, partition);
}

std::vector<Tensor> all_gather_list(const Tensor& x, const Group& group) {
  return detail::run_sync("all_gather_list", group, detail::all_gather_list, x);
}

Pending<std::vector<Tensor>> all_gather_list_async(const Tensor& x, const Group& group) {
  return detail::run_async("all_gather_list", group, detail::all_gather_list, x);
}

Tensor gather(const Tensor& x, int64_t dim, int root, const Group& group,
              const OptionalPartition& partition) {
  return detail::run_sync("gather", group, detail::gather, x, dim, root, partition);
}

Pending<> gather_async(const Tensor& x, int64_t dim, int root, const Group& group,
                       const OptionalPartition& partition) {
  return detail::run_async("gather", group, detail::gather, x, dim, root, partition);
}

}  // namespace shardwise
