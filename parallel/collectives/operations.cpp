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

void describe(Exchange& exchange, const Tensor& x) {
  check_tensor(x);
  exchange.call.dtype = x.scalar_type();
  exchange.call.device = x.device().type();
  exchange.call.shape.emplace(x.sizes().begin(), x.sizes().end());
}

/// Describes a shard, whose length along `dim` is its own. Returns `dim` counted from the front.
int64_t describe_shard(Exchange& exchange, const Tensor& x, int64_t dim) {
  describe(exchange, x);
  dim = wrap_dim(dim, x.sizes());
  (*exchange.call.shape)[dim] = Call::kAny;
  exchange.call.dims = {dim};
  return dim;
}

void describe_partition(Exchange& exchange, const Partition& partition) {
  exchange.call.lengths.append(partition.sizes().begin(), partition.sizes().end());
}

void describe_root(Exchange& exchange, int root) {
  exchange.call.root = root;
  require(root >= 0 && root < exchange.size(), "root ", root, " is not in this group of ",
          exchange.size(), "; give a rank within the group, not a world rank");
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
std::vector<int64_t> gather_numbers(Exchange& exchange, at::IntArrayRef numbers,
                                    at::IntArrayRef counts) {
  const Tensor mine = at::detail::empty_cpu({std::ssize(numbers)}, at::kLong);
  std::copy(numbers.begin(), numbers.end(), mine.data_ptr<int64_t>());
  const Tensor all = at::detail::empty_cpu({c10::sum_integers(counts)}, at::kLong);
  exchange.host().all_gather(exchange.digest(), mine, all, {0, counts});
  return {all.data_ptr<int64_t>(), all.data_ptr<int64_t>() + all.numel()};
}

std::vector<int64_t> gather_number(Exchange& exchange, int64_t number) {
  return gather_numbers(exchange, {number}, std::vector<int64_t>(exchange.size(), 1));
}

Partition partition_to_join(Exchange& exchange, const OptionalPartition& given, int64_t length) {
  if (!given) return Partition::from_sizes(gather_number(exchange, length));
  check_partition_to_join(*given, length, exchange.rank(), exchange.size());
  return *given;
}

Reducible describe_reduction(Exchange& exchange, const Tensor& x, ReduceOp op) {
  describe(exchange, x);
  exchange.call.op = op;
  return {x.scalar_type(), op};
}

Tensor reduce_part(Exchange& exchange, const Reducible& form, const Tensor& x, Cut cut) {
  const Tensor in = form.encode(x);
  const Tensor out = new_like(in, with_length(in.sizes(), cut.dim, cut.sizes[exchange.rank()]));
  exchange.transport_for(in).reduce_scatter(exchange.digest(), in, cut, out, form.op());
  return form.decode(out);
}

/// What `scatter` tells the other ranks of the root's tensor.
struct Outline {
  static constexpr int64_t kMaxDims = 64;
  at::ScalarType dtype;
  at::MemoryFormat format;
  bool on_cpu;
  int64_t dims;
  std::array<int64_t, kMaxDims> shape;
};

Outline share_outline(Exchange& exchange, const Tensor& x, int root) {
  const Tensor bytes = at::zeros({sizeof(Outline)}, at::kByte);
  auto& outline = *static_cast<Outline*>(bytes.data_ptr());
  if (exchange.rank() == root) {
    check_tensor(x);
    require(x.dim() <= Outline::kMaxDims, "the tensor has over 64 dimensions; reshape it");
    outline = {x.scalar_type(), format_of(x), x.is_cpu(), x.dim(), {}};
    std::copy(x.sizes().begin(), x.sizes().end(), outline.shape.begin());
  }
  exchange.host().broadcast(exchange.digest(), bytes, root);
  return outline;
}

}  // namespace

Partition lengths_of(Exchange& exchange, const Tensor& x, int64_t dim) {
  check_tensor(x);
  return partition_to_join(exchange, std::nullopt, x.size(wrap_dim(dim, x.sizes())));
}

Tensor all_reduce(Exchange& exchange, const Tensor& x, ReduceOp op) {
  const Reducible form = describe_reduction(exchange, x, op);
  const Tensor in = form.encode(dense(x));
  const Tensor out = new_like(in, in.sizes());
  exchange.transport_for(in).all_reduce(exchange.digest(), in, out, form.op());
  return in_format(form.decode(out), format_of(x));
}

Tensor all_reduce_(Exchange& exchange, const Tensor& x, ReduceOp op) {
  const Reducible form = describe_reduction(exchange, x, op);
  check_writable(x);
  const Tensor values = form.encode(dense(x));
  exchange.transport_for(values).all_reduce(exchange.digest(), values, values, form.op());
  return write_back(x, form.decode(values));
}

Tensor reduce(Exchange& exchange, const Tensor& x, int root, ReduceOp op) {
  const Reducible form = describe_reduction(exchange, x, op);
  describe_root(exchange, root);
  const auto lengths = all_at(root, x.numel(), exchange.size());
  const Tensor out = reduce_part(exchange, form, dense(x).view(-1), {0, lengths});
  return exchange.rank() == root ? in_format(out.view(x.sizes()).detach(), format_of(x)) : Tensor();
}

Tensor reduce_scatter(Exchange& exchange, const Tensor& x, int64_t dim, ReduceOp op,
                      const OptionalPartition& partition) {
  const Reducible form = describe_reduction(exchange, x, op);
  dim = wrap_dim(dim, x.sizes());
  exchange.call.dims = {dim};
  const Partition parts = partition_to_split(partition, x.size(dim), exchange.size());
  describe_partition(exchange, parts);
  return in_format(reduce_part(exchange, form, dense(x), {dim, parts.sizes()}), format_of(x));
}

Tensor all_gather(Exchange& exchange, const Tensor& x, int64_t dim,
                  const OptionalPartition& partition) {
  dim = describe_shard(exchange, x, dim);
  const Partition parts = partition_to_join(exchange, partition, x.size(dim));
  describe_partition(exchange, parts);
  const Tensor out = new_like(x, with_length(x.sizes(), dim, parts.total()));
  exchange.transport_for(x).all_gather(exchange.digest(), dense(x), out, {dim, parts.sizes()});
  return in_format(out, format_of(x));
}

std::vector<Tensor> all_gather_list(Exchange& exchange, const Tensor& x) {
  describe(exchange, x);
  exchange.call.shape.reset();
  const auto dims = gather_number(exchange, x.dim());
  const auto numbers = gather_numbers(exchange, x.sizes(), dims);
  std::vector<at::IntArrayRef> shapes;
  std::vector<int64_t> counts;
  size_t offset = 0;
  for (const int64_t count : dims) {
    shapes.push_back(at::IntArrayRef(numbers).slice(offset, count));
    counts.push_back(c10::multiply_integers(shapes.back()));
    offset += count;
  }

  const Tensor flat = new_like(x, {c10::sum_integers(counts)});
  exchange.transport_for(x).all_gather(exchange.digest(), dense(x).view(-1), flat, {0, counts});
  std::vector<Tensor> parts = flat.split_with_sizes(counts);
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    const auto format = dims[rank] == x.dim() ? format_of(x) : at::MemoryFormat::Contiguous;
    parts[rank] = parts[rank].view(shapes[rank]).clone(format);
  }
  return parts;
}

Tensor gather(Exchange& exchange, const Tensor& x, int64_t dim, int root,
              const OptionalPartition& partition) {
  dim = describe_shard(exchange, x, dim);
  describe_root(exchange, root);
  const Partition parts = partition_to_join(exchange, partition, x.size(dim));
  describe_partition(exchange, parts);
  const bool is_root = exchange.rank() == root;
  const auto sent = all_at(root, x.size(dim), exchange.size());
  const auto received = is_root ? parts.sizes() : std::vector<int64_t>(exchange.size());
  const Tensor out = new_like(x, with_length(x.sizes(), dim, is_root ? parts.total() : 0));
  exchange.transport_for(x).all_to_all(exchange.digest(), dense(x), {dim, sent}, out,
                                       {dim, received});
  return is_root ? in_format(out, format_of(x)) : Tensor();
}

Tensor broadcast_(Exchange& exchange, const Tensor& x, int root) {
  describe(exchange, x);
  describe_root(exchange, root);
  const bool is_root = exchange.rank() == root;
  if (!is_root) check_writable(x);
  const Tensor values = is_root || is_dense(x) ? dense(x) : new_like(x, x.sizes());
  exchange.transport_for(x).broadcast(exchange.digest(), values, root);
  return is_root ? x : write_back(x, values);
}

Tensor scatter(Exchange& exchange, const Tensor& x, int64_t dim, int root,
               const OptionalPartition& partition) {
  describe_root(exchange, root);
  const Outline outline = share_outline(exchange, x, root);
  const at::IntArrayRef shape(outline.shape.data(), outline.dims);
  dim = wrap_dim(dim, shape);
  exchange.call.dims = {dim};
  const Partition parts = partition_to_split(partition, shape[dim], exchange.size());
  describe_partition(exchange, parts);

  const bool is_root = exchange.rank() == root;
  const auto options =
      at::dtype(outline.dtype).device(outline.on_cpu ? at::kCPU : exchange.channel.device());
  const Tensor in = is_root ? dense(x) : at::empty(with_length(shape, dim, 0), options);
  const int64_t length = parts.size(exchange.rank());
  const auto sent = is_root ? parts.sizes() : std::vector<int64_t>(exchange.size());
  const auto received = all_at(root, length, exchange.size());
  const Tensor out = new_like(in, with_length(shape, dim, length));
  exchange.transport_for(in).all_to_all(exchange.digest(), in, {dim, sent}, out, {dim, received});
  return in_format(out, outline.format);
}

Resplit plan_resplit(Exchange& exchange, const Tensor& x, int64_t split_dim, int64_t join_dim,
                     const OptionalPartition& split, const OptionalPartition& joined) {
  join_dim = describe_shard(exchange, x, join_dim);
  split_dim = wrap_dim(split_dim, x.sizes());
  exchange.call.dims = {split_dim, join_dim};
  Partition sent = partition_to_split(split, x.size(split_dim), exchange.size());
  if (split) describe_partition(exchange, sent);
  Partition lengths = partition_to_join(exchange, joined, x.size(join_dim));
  if (split_dim != join_dim) return {split_dim, join_dim, std::move(sent), std::move(lengths)};

  // Along one dimension, each rank cuts its own length. These lengths differ by rank, so the
  // all-to-all cannot compare them: what they follow from is compared here.
  if (joined) {
    describe_partition(exchange, lengths);
    exchange.host().meet(exchange.digest());
  }
  std::vector<int64_t> received;
  for (const int64_t length : lengths.sizes()) {
    received.push_back(partition_to_split(split, length, exchange.size()).size(exchange.rank()));
  }
  return {split_dim, join_dim, std::move(sent), Partition::from_sizes(std::move(received))};
}

Tensor all_to_all(Exchange& exchange, const Tensor& x, const Resplit& plan) {
  describe_shard(exchange, x, plan.join_dim);
  exchange.call.dims = {plan.split_dim, plan.join_dim};
  exchange.call.lengths.clear();
  if (plan.split_dim != plan.join_dim) {
    describe_partition(exchange, plan.sent);
    describe_partition(exchange, plan.received);
  }
  auto shape = with_length(x.sizes(), plan.split_dim, plan.sent.size(exchange.rank()));
  shape[plan.join_dim] = plan.received.total();
  const Tensor out = new_like(x, shape);
  exchange.transport_for(x).all_to_all(exchange.digest(), dense(x),
                                       {plan.split_dim, plan.sent.sizes()}, out,
                                       {plan.join_dim, plan.received.sizes()});
  return in_format(out, format_of(x));
}

}  // namespace shardwise::detail
