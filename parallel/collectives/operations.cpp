#include "parallel/collectives/operations.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Functions.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>

#include "memory/pooled_tensor.h"
#include "parallel/collectives/arguments.h"
#include "parallel/collectives/wire_format.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

void describe(CallContext& call, const Tensor& x) {
  check_tensor(x);
  call.signature.dtype = x.scalar_type();
  call.signature.device = x.device().type();
  call.signature.shape.emplace(x.sizes().begin(), x.sizes().end());
}

/// Describes a shard, whose length along `dim` is its own. Returns `dim` counted from the front.
int64_t describe_shard(CallContext& call, const Tensor& x, int64_t dim) {
  describe(call, x);
  dim = wrap_dim(dim, x.sizes());
  (*call.signature.shape)[dim] = CallSignature::kAny;
  call.signature.dims = {dim};
  return dim;
}

void describe_partition(CallContext& call, const Partition& partition) {
  call.signature.lengths.append(partition.sizes().begin(), partition.sizes().end());
}

void describe_root(CallContext& call, int root) {
  call.signature.root = root;
  require(root >= 0 && root < call.size(), "root ", root, " is not in this group of ", call.size(),
          "; give a rank within the group, not a world rank");
}

void check_writable(const Tensor& x) {
  require(at::has_internal_overlap(x) != at::MemOverlap::Yes,
          "the tensor is expanded, so it cannot be written in place; clone() it first");
  require(!x.is_inference() || c10::InferenceMode::is_enabled(),
          "an inference tensor cannot be written outside InferenceMode; clone() it first");
}

bool is_dense(const Tensor& x) { return x.is_contiguous() && !x.is_conj() && !x.is_neg(); }

Tensor dense(const Tensor& x) {
  return is_dense(x) ? x : x.resolve_conj().resolve_neg().contiguous();
}

at::DimVector with_length(at::IntArrayRef shape, int64_t dim, int64_t length) {
  at::DimVector result(shape.begin(), shape.end());
  result[dim] = length;
  return result;
}

Tensor in_format(const Tensor& x, at::MemoryFormat format) {
  if (format == at::MemoryFormat::Contiguous) return x;
  return at::empty(x.sizes(), x.options().memory_format(format)).copy_(x);
}

/// Ends an in-place call whose result was made in `result`, which may be `x`.
Tensor write_back(const Tensor& x, const Tensor& result) {
  if (!result.is_same(x)) return x.copy_(result);
  // Autograd must see the change, or it would differentiate with overwritten values.
  if (!x.is_inference()) x.unsafeGetTensorImpl()->bump_version();
  return x;
}

/// Lengths that give all of `length` to `root`.
std::vector<int64_t> all_at(int root, int64_t length, int ranks) {
  std::vector<int64_t> lengths(ranks);
  lengths[root] = length;
  return lengths;
}

/// Every rank's `numbers`, joined. Rank r gives `counts[r]` of them.
std::vector<int64_t> gather_numbers(CallContext& call, at::IntArrayRef numbers,
                                    at::IntArrayRef counts) {
  const Tensor mine = at::detail::empty_cpu({std::ssize(numbers)}, at::kLong);
  std::copy(numbers.begin(), numbers.end(), mine.data_ptr<int64_t>());
  const Tensor all = at::detail::empty_cpu({c10::sum_integers(counts)}, at::kLong);
  call.host().all_gather(call.fingerprint(), mine, all, {0, counts});
  return {all.data_ptr<int64_t>(), all.data_ptr<int64_t>() + all.numel()};
}

std::vector<int64_t> gather_number(CallContext& call, int64_t number) {
  return gather_numbers(call, {number}, std::vector<int64_t>(call.size(), 1));
}

Partition partition_to_join(CallContext& call, const OptionalPartition& given, int64_t length) {
  if (!given) return Partition::from_sizes(gather_number(call, length));
  check_partition_to_join(*given, length, call.rank(), call.size());
  return *given;
}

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

/// What `scatter` tells the other ranks of the root's tensor.
struct TensorMetadata {
  static constexpr int64_t kMaxDims = 64;
  at::ScalarType dtype;
  at::MemoryFormat format;
  bool on_cpu;
  int64_t dims;
  std::array<int64_t, kMaxDims> shape;
};

TensorMetadata broadcast_metadata(CallContext& call, const Tensor& x, int root) {
  const Tensor bytes = at::zeros({sizeof(TensorMetadata)}, at::kByte);
  auto& metadata = *static_cast<TensorMetadata*>(bytes.data_ptr());
  if (call.rank() == root) {
    check_tensor(x);
    require(x.dim() <= TensorMetadata::kMaxDims, "the tensor has over 64 dimensions; reshape it");
    metadata = {x.scalar_type(), format_of(x), x.is_cpu(), x.dim(), {}};
    std::copy(x.sizes().begin(), x.sizes().end(), metadata.shape.begin());
  }
  call.host().broadcast(call.fingerprint(), bytes, root);
  return metadata;
}

}  // namespace

Partition lengths_of(CallContext& call, const Tensor& x, int64_t dim) {
  check_tensor(x);
  return partition_to_join(call, std::nullopt, x.size(wrap_dim(dim, x.sizes())));
}

Tensor all_reduce(CallContext& call, const Tensor& x, ReduceOp op) {
  const WireFormat wire = describe_reduction(call, x, op);
  const Tensor in = wire.encode(dense(x));
  const Tensor out = new_like(in, in.sizes());
  call.transport_for(in).all_reduce(call.fingerprint(), in, out, wire.op());
  return in_format(wire.decode(out), format_of(x));
}

Tensor all_reduce_(CallContext& call, const Tensor& x, ReduceOp op) {
  const WireFormat wire = describe_reduction(call, x, op);
  check_writable(x);
  const Tensor values = wire.encode(dense(x));
  call.transport_for(values).all_reduce(call.fingerprint(), values, values, wire.op());
  return write_back(x, wire.decode(values));
}

Tensor reduce(CallContext& call, const Tensor& x, int root, ReduceOp op) {
  const WireFormat wire = describe_reduction(call, x, op);
  describe_root(call, root);
  const auto lengths = all_at(root, x.numel(), call.size());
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
  return in_format(reduce_part(call, wire, dense(x), {dim, parts.sizes()}), format_of(x));
}

Tensor all_gather(CallContext& call, const Tensor& x, int64_t dim,
                  const OptionalPartition& partition) {
  dim = describe_shard(call, x, dim);
  const Partition parts = partition_to_join(call, partition, x.size(dim));
  describe_partition(call, parts);
  const Tensor out = new_like(x, with_length(x.sizes(), dim, parts.total()));
  call.transport_for(x).all_gather(call.fingerprint(), dense(x), out, {dim, parts.sizes()});
  return in_format(out, format_of(x));
}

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

  const Tensor flat = new_like(x, {c10::sum_integers(counts)});
  call.transport_for(x).all_gather(call.fingerprint(), dense(x).view(-1), flat, {0, counts});
  std::vector<Tensor> parts = flat.split_with_sizes(counts);
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    const auto format = dims[rank] == x.dim() ? format_of(x) : at::MemoryFormat::Contiguous;
    parts[rank] = parts[rank].view(shapes[rank]).clone(format);
  }
  return parts;
}

Tensor gather(CallContext& call, const Tensor& x, int64_t dim, int root,
              const OptionalPartition& partition) {
  dim = describe_shard(call, x, dim);
  describe_root(call, root);
  const Partition parts = partition_to_join(call, partition, x.size(dim));
  describe_partition(call, parts);
  const bool is_root = call.rank() == root;
  const auto sent = all_at(root, x.size(dim), call.size());
  const auto received = is_root ? parts.sizes() : std::vector<int64_t>(call.size());
  const Tensor out = new_like(x, with_length(x.sizes(), dim, is_root ? parts.total() : 0));
  call.transport_for(x).all_to_all(call.fingerprint(), dense(x), {dim, sent}, out, {dim, received});
  return is_root ? in_format(out, format_of(x)) : Tensor();
}

Tensor broadcast_(CallContext& call, const Tensor& x, int root) {
  describe(call, x);
  describe_root(call, root);
  const bool is_root = call.rank() == root;
  if (!is_root) check_writable(x);
  const Tensor values = is_root || is_dense(x) ? dense(x) : new_like(x, x.sizes());
  call.transport_for(x).broadcast(call.fingerprint(), values, root);
  return is_root ? x : write_back(x, values);
}

Tensor scatter(CallContext& call, const Tensor& x, int64_t dim, int root,
               const OptionalPartition& partition) {
  describe_root(call, root);
  const TensorMetadata metadata = broadcast_metadata(call, x, root);
  const at::IntArrayRef shape(metadata.shape.data(), metadata.dims);
  dim = wrap_dim(dim, shape);
  call.signature.dims = {dim};
  const Partition parts = partition_to_split(partition, shape[dim], call.size());
  describe_partition(call, parts);

  const bool is_root = call.rank() == root;
  const auto options =
      at::dtype(metadata.dtype).device(metadata.on_cpu ? at::kCPU : call.communicator.device());
  const Tensor in = is_root ? dense(x) : at::empty(with_length(shape, dim, 0), options);
  const int64_t length = parts.size(call.rank());
  const auto sent = is_root ? parts.sizes() : std::vector<int64_t>(call.size());
  const auto received = all_at(root, length, call.size());
  const Tensor out = new_like(in, with_length(shape, dim, length));
  call.transport_for(in).all_to_all(call.fingerprint(), in, {dim, sent}, out, {dim, received});
  return in_format(out, metadata.format);
}

AllToAllPlan plan_all_to_all(CallContext& call, const Tensor& x, int64_t split_dim,
                             int64_t join_dim, const OptionalPartition& split,
                             const OptionalPartition& joined) {
  join_dim = describe_shard(call, x, join_dim);
  split_dim = wrap_dim(split_dim, x.sizes());
  call.signature.dims = {split_dim, join_dim};
  Partition sent = partition_to_split(split, x.size(split_dim), call.size());
  if (split) describe_partition(call, sent);
  Partition lengths = partition_to_join(call, joined, x.size(join_dim));
  if (split_dim != join_dim) return {split_dim, join_dim, std::move(sent), std::move(lengths)};

  // Along one dimension, each rank cuts its own length. These lengths differ by rank, so the
  // all-to-all cannot compare them: what they follow from is compared here.
  if (joined) {
    describe_partition(call, lengths);
    call.host().checked_barrier(call.fingerprint());
  }
  std::vector<int64_t> received;
  for (const int64_t length : lengths.sizes()) {
    received.push_back(partition_to_split(split, length, call.size()).size(call.rank()));
  }
  return {split_dim, join_dim, std::move(sent), Partition::from_sizes(std::move(received))};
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
  const Tensor out = new_like(x, shape);
  call.transport_for(x).all_to_all(call.fingerprint(), dense(x),
                                   {plan.split_dim, plan.sent.sizes()}, out,
                                   {plan.join_dim, plan.received.sizes()});
  return in_format(out, format_of(x));
}

}  // namespace shardwise::detail
