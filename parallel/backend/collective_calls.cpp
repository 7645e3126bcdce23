#include "parallel/backend/collective_calls.h"

#include <ATen/Functions.h>
#include <c10/util/accumulate.h>

#include "memory/pooled_tensor.h"
#include "parallel/collectives/call_steps.h"
#include "parallel/collectives/windows.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

void check_like(const Tensor& x, const Tensor& like) {
  check_cpu_tensor(x);
  require(x.dtype() == like.dtype(), "the tensors are ", x.dtype(), " and ", like.dtype(),
          "; give one dtype");
}

void check_holds_all(const Tensor& whole, const Tensor& part, int ranks) {
  check_like(whole, part);
  require(whole.numel() == part.numel() * ranks, "the tensor for all ranks has ", whole.numel(),
          " values, which is not ", ranks, " times the ", part.numel(), " of one rank");
}

/// Flat memory in which a transport can build `out`: its own, if possible.
Tensor buffer_for(const Tensor& out) {
  return is_dense(out) ? out.view(-1) : new_like(out, {out.numel()});
}

void copy_unless_same(const Tensor& out, const Tensor& result) {
  if (is_dense(out) && out.const_data_ptr() == result.const_data_ptr()) return;
  out.copy_(result.view(out.sizes()));
}

/// How many values of `x` each rank's rows have.
std::vector<int64_t> lengths_of_rows(const Tensor& x, at::IntArrayRef split, int ranks) {
  require(x.dim() > 0, "a 0-dim tensor cannot be split; unsqueeze it first");
  require(!split.empty() || x.size(0) % ranks == 0, x.size(0), " rows do not divide among ", ranks,
          " ranks; give split sizes");
  std::vector<int64_t> lengths =
      split.empty() ? std::vector(ranks, x.size(0) / ranks) : split.vec();
  require(std::ssize(lengths) == ranks && std::ranges::min(lengths) >= 0 &&
              std::ranges::max(lengths) <= x.size(0) && c10::sum_integers(lengths) == x.size(0),
          "the split sizes ", split, " do not divide ", x.size(0), " rows among ", ranks, " ranks");
  for (int64_t& length : lengths) length *= c10::multiply_integers(x.sizes().slice(1));
  return lengths;
}

}  // namespace

void check_cpu_tensor(const Tensor& x) {
  check_tensor(x);
  require(x.is_cpu(), "a tensor is on ", x.device(), "; this backend takes only CPU tensors");
}

void CollectiveCall::begin_part(size_t part, size_t parts) {
  call_.signature = {.operation = call_.signature.operation, .caller = call_.signature.caller};
  if (parts > 1) call_.signature.contents = concat("tensor ", part + 1, " of ", parts);
}

void CollectiveCall::describe_values(const Tensor& x) {
  check_cpu_tensor(x);
  call_.signature.dtype = x.scalar_type();
  call_.signature.shape = {x.numel()};
}

std::vector<int64_t> CollectiveCall::check_list(const Tensors& list, const Tensor& like) const {
  require(std::ssize(list) == call_.size(), "the list has ", list.size(),
          " tensors; give one for each of the ", call_.size(), " ranks");
  std::vector<int64_t> lengths;
  for (const Tensor& x : list) {
    check_like(x, like);
    lengths.push_back(x.numel());
  }
  return lengths;
}

std::vector<int64_t> CollectiveCall::describe_list(const Tensors& list, const Tensor& own) {
  describe_values(own);
  call_.signature.shape.reset();
  std::vector<int64_t> lengths = check_list(list, own);
  call_.signature.lengths.assign(lengths.begin(), lengths.end());
  require(lengths[call_.rank()] == own.numel(), "this rank's tensor has ", own.numel(),
          " values, but its place in the list has ", lengths[call_.rank()]);
  return lengths;
}

void CollectiveCall::describe_rooted(const Tensor& own, const Tensors& list, int64_t root) {
  describe_values(own);
  describe_root(call_, root);
  if (call_.rank() != root) return;
  for (const int64_t length : check_list(list, own)) {
    require(length == own.numel(), "a tensor in the list has ", length,
            " values, but each rank's has ", own.numel());
  }
}

std::optional<ReduceOp> CollectiveCall::describe_op(const Tensor& x, Op op) {
  using C10d = c10d::ReduceOp;
  for (const auto& [theirs, ours] : {std::pair{C10d::SUM, ReduceOp::Sum},
                                     {C10d::AVG, ReduceOp::Mean},
                                     {C10d::PRODUCT, ReduceOp::Product},
                                     {C10d::MIN, ReduceOp::Min},
                                     {C10d::MAX, ReduceOp::Max}}) {
    if (op == theirs) return call_.signature.op = ours;
  }
  require(op == C10d::BAND || op == C10d::BOR || op == C10d::BXOR,
          "like Gloo, this backend has no PREMUL_SUM; multiply the tensor, and use SUM");
  require(c10::isIntegralType(x.scalar_type(), /*includeBool=*/true),
          "a bitwise operation needs integers or bools, not ", x.dtype());
  call_.signature.contents += op == C10d::BAND ? "BAND" : op == C10d::BOR ? "BOR" : "BXOR";
  return std::nullopt;
}

Tensors CollectiveCall::only_at(int64_t root, const Tensor& x) const {
  Tensors list(call_.size(), new_like(x, {0}));
  list[root] = x;
  return list;
}

void CollectiveCall::barrier() { call_.host().checked_barrier(call_.fingerprint()); }

void CollectiveCall::on_gloo(const std::string& what, const Tensors& tensors,
                             C10dConnection::Start start) {
  require(!tensors.empty(), "the list of tensors is empty");
  require(gloo_ != nullptr || tensors.size() == 1, "a group of one takes one tensor in a call");
  call_.signature.dtype = tensors[0].scalar_type();
  call_.signature.shape.emplace(tensors[0].sizes().begin(), tensors[0].sizes().end());
  call_.signature.contents += what;
  barrier();
  if (gloo_ != nullptr) gloo_->run(std::move(start));
}

Tensor CollectiveCall::reduce_bitwise(const Tensors& parts, Op op) {
  Tensors flat;
  for (const Tensor& part : parts) flat.push_back(part.reshape(-1));
  Tensor all = at::cat(flat);
  barrier();
  if (gloo_ == nullptr || all.numel() == 0) return all;
  gloo_->run([bytes = Tensors{all.view(at::kByte)}, op](c10d::Backend& gloo) mutable {
    c10d::AllreduceOptions options;
    options.reduceOp = op;
    return gloo.allreduce(bytes, options);
  });
  return all;
}

void CollectiveCall::broadcast(const Tensor& x, int64_t root) {
  describe_values(x);
  describe_root(call_, root);
  if (call_.rank() != root) check_writable(x);
  const Tensor values = dense(x);
  call_.host().broadcast(call_.fingerprint(), values, static_cast<int>(root));
  if (call_.rank() != root) copy_unless_same(x, values);
}

void CollectiveCall::all_reduce(const Tensor& x, Op op) {
  describe_values(x);
  check_writable(x);
  const auto own_op = describe_op(x, op);
  if (!own_op) return copy_unless_same(x, reduce_bitwise({x}, op));
  const WireFormat wire(x.scalar_type(), *own_op);
  const Tensor values = wire.encode(dense(x));
  call_.host().all_reduce(call_.fingerprint(), values, values, wire.op());
  copy_unless_same(x, wire.decode(values));
}

void CollectiveCall::reduce(const Tensor& x, int64_t root, Op op) {
  describe_values(x);
  describe_root(call_, root);
  const Tensors parts = only_at(root, x);
  reduce_scatter(parts[call_.rank()], parts, op);
}

void CollectiveCall::all_gather(const Tensors& out, const Tensor& in) {
  describe_list(out, in);
  std::ranges::for_each(out, check_writable);
  all_gather_in_windows(call_, in, out);
}

void CollectiveCall::gather(const Tensors& out, const Tensor& in, int64_t root) {
  describe_rooted(in, out, root);
  const Tensors received = call_.rank() == root ? out : Tensors(call_.size(), new_like(in, {0}));
  std::ranges::for_each(received, check_writable);
  all_to_all_in_windows(call_, only_at(root, in), received, in.numel());
}

void CollectiveCall::scatter(const Tensor& out, const Tensors& in, int64_t root) {
  describe_rooted(out, in, root);
  check_writable(out);
  const Tensors sent = call_.rank() == root ? in : Tensors(call_.size(), new_like(out, {0}));
  all_to_all_in_windows(call_, sent, only_at(root, out), out.numel());
}

void CollectiveCall::reduce_scatter(const Tensor& out, const Tensors& in, Op op) {
  const std::vector<int64_t> lengths = describe_list(in, out);
  check_writable(out);
  const auto own_op = describe_op(out, op);
  if (!own_op)
    return copy_unless_same(out, reduce_bitwise(in, op).split_with_sizes(lengths)[call_.rank()]);
  const WireFormat wire(out.scalar_type(), *own_op);
  reduce_scatter_in_windows(call_, wire, in, out);
}

int64_t CollectiveCall::agree_on_parts(const std::vector<int64_t>& sent,
                                       const std::vector<int64_t>& expected) {
  const int64_t size = call_.size();
  call_.signature.shape.reset();
  std::vector<int64_t> own = sent;
  own.insert(own.end(), expected.begin(), expected.end());
  const std::vector<int64_t> all = gather_numbers(call_, own, std::vector(size, 2 * size));
  const std::vector<int>& ranks = call_.communicator.members().ranks;
  for (int64_t from = 0; from < size; ++from) {
    for (int64_t to = 0; to < size; ++to) {
      const int64_t given = all[2 * size * from + to], wanted = all[2 * size * to + size + from];
      require(given == wanted, "rank ", ranks[from], " sends ", given, " values to rank ",
              ranks[to], ", which expects ", wanted);
    }
  }
  return std::ranges::max(all);
}

void CollectiveCall::all_to_all(const Tensors& out, const Tensors& in) {
  require(!in.empty(), "the list of tensors is empty");
  describe_values(in[0]);
  const auto sent = check_list(in, in[0]), expected = check_list(out, in[0]);
  std::ranges::for_each(out, check_writable);
  all_to_all_in_windows(call_, in, out, agree_on_parts(sent, expected));
}

void CollectiveCall::all_gather_flat(const Tensor& out, const Tensor& in) {
  describe_values(in);
  check_holds_all(out, in, call_.size());
  check_writable(out);
  const Tensor whole = buffer_for(out);
  Tensor own = dense(in).view(-1);
  if (own.is_alias_of(whole)) {
    const bool is_in_place =
        own.storage_offset() == whole.storage_offset() + call_.rank() * own.numel();
    if (!is_in_place || !call_.host().gathers_in_place())
      own = new_like(own, own.sizes()).copy_(own);
  }
  call_.host().all_gather(call_.fingerprint(), own, whole,
                          {0, std::vector(call_.size(), in.numel())});
  copy_unless_same(out, whole);
}

void CollectiveCall::reduce_scatter_flat(const Tensor& out, const Tensor& in, Op op) {
  describe_values(out);
  check_holds_all(in, out, call_.size());
  check_writable(out);
  const std::vector lengths(call_.size(), out.numel());
  const auto own_op = describe_op(out, op);
  if (!own_op)
    return copy_unless_same(out, reduce_bitwise({in}, op).split_with_sizes(lengths)[call_.rank()]);
  const WireFormat wire(out.scalar_type(), *own_op);
  const Tensor values = wire.encode(dense(in)).view(-1);
  const Tensor sums =
      wire.is_direct() && !out.is_alias_of(in) ? buffer_for(out) : new_like(values, {out.numel()});
  call_.host().reduce_scatter(call_.fingerprint(), values, {0, lengths}, sums, wire.op());
  copy_unless_same(out, wire.decode(sums));
}

void CollectiveCall::all_to_all_flat(const Tensor& out, const Tensor& in, at::IntArrayRef out_split,
                                     at::IntArrayRef in_split) {
  describe_values(in);
  check_like(out, in);
  check_writable(out);
  const auto sent = lengths_of_rows(in, in_split, call_.size());
  const auto expected = lengths_of_rows(out, out_split, call_.size());
  if (agree_on_parts(sent, expected) == 0) return;
  const Tensor received = out.is_alias_of(in) ? new_like(out, {out.numel()}) : buffer_for(out);
  call_.host().all_to_all(kUnchecked, dense(in).view(-1), {0, sent}, received, {0, expected});
  copy_unless_same(out, received);
}

}  // namespace shardwise::detail
