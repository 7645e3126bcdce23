// broadcast_ and scatter. A scatter is an all-to-all in which only the root sends.

#include "parallel/collectives/broadcast.h"

#include <ATen/Functions.h>
#include <c10/util/accumulate.h>

#include "memory/pooled_tensor.h"
#include "parallel/collectives/call_steps.h"
#include "parallel/collectives/tensor_metadata.h"
#include "parallel/collectives/windows.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {

using at::Tensor;

namespace detail {

Tensor broadcast_(CallContext& call, const Tensor& x, int root) {
  describe(call, x);
  describe_root(call, root);
  const bool is_root = call.rank() == root;
  if (!is_root) check_writable(x);
  if (needs_windows(call, x, x.numel())) {
    broadcast_in_windows(call, x, root);
    return is_root ? x : write_back(x, x);
  }
  const Tensor values = is_root || is_dense(x) ? dense(x) : new_like(x, x.sizes());
  call.transport_for(x).broadcast(call.fingerprint(), values, root);
  return is_root ? x : write_back(x, values);
}

namespace {

TensorMetadata broadcast_metadata(CallContext& call, const Tensor& x, int root) {
  const Tensor bytes =
      bytes_of_value(call.rank() == root ? TensorMetadata::of(x) : TensorMetadata{});
  call.host().broadcast(call.fingerprint(), bytes, root);
  return *static_cast<const TensorMetadata*>(bytes.const_data_ptr());
}

Tensor scatter(CallContext& call, const Tensor& x, int64_t dim, int root,
               const OptionalPartition& partition) {
  describe_root(call, root);
  const TensorMetadata metadata = broadcast_metadata(call, x, root);
  const at::IntArrayRef shape = metadata.sizes();
  dim = wrap_dim(dim, shape);
  call.signature.dims = {dim};
  const Partition parts = partition_to_split(partition, shape[dim], call.size());
  describe_partition(call, parts);

  const bool is_root = call.rank() == root;
  const Tensor in = is_root ? x : at::empty(with_length(shape, dim, 0), metadata.options(call));
  const int64_t length = parts.size(call.rank());
  const auto sent = is_root ? parts.sizes() : std::vector<int64_t>(call.size());
  const auto received = root_only_lengths(root, length, call.size());
  if (needs_windows(call, in, c10::multiply_integers(shape))) {
    Tensor out = new_result(in, with_length(shape, dim, length), metadata.format);
    all_to_all_in_windows(call, in.split_with_sizes(sent, dim), out.split_with_sizes(received, dim),
                          values_with_length(shape, dim, std::ranges::max(parts.sizes())));
    return out;
  }
  const Tensor out = new_like(in, with_length(shape, dim, length));
  call.transport_for(in).all_to_all(call.fingerprint(), dense(in), {dim, sent}, out,
                                    {dim, received});
  return in_format(out, metadata.format);
}

}  // namespace
}  // namespace detail

Tensor broadcast_(const Tensor& x, int root, const Group& group) {
  return detail::run_sync("broadcast", group, detail::broadcast_, x, root);
}

Pending<> broadcast_async_(const Tensor& x, int root, const Group& group) {
  return detail::run_async("broadcast", group, detail::broadcast_, x, root);
}

Tensor scatter(const Tensor& x, int64_t dim, int root, const Group& group,
               const OptionalPartition& partition) {
  return detail::run_sync("scatter", group, detail::scatter, x, dim, root, partition);
}

Pending<> scatter_async(const Tensor& x, int64_t dim, int root, const Group& group,
                        const OptionalPartition& partition) {
  return detail::run_async("scatter", group, detail::scatter, group.rank() == root ? x : Tensor(),
                           dim, root, partition);
}

}  // namespace shardwise
