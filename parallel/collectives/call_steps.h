#pragma once

#include "parallel/collectives/arguments.h"
#include "parallel/groups/communicator.h"
#include "shardwise/parallel/pending.h"

// The steps that collectives are made of. Each collective has one body, a function of a
// `CallContext`, which its sync and async forms share. The body checks the arguments, describes
// them in the call's signature, makes the tensors contiguous, and calls the transport.
namespace shardwise::detail {

/// Runs `body(call, x, arguments...)` now, as the group's next call.
template <typename Body, typename... Arguments>
auto run_sync(std::string_view name, const Group& group, Body body, const at::Tensor& x,
              const Arguments&... arguments) {
  return group.communicator().run(name, value_bytes(x),
                                  [&](CallContext& call) { return body(call, x, arguments...); });
}

/// Queues `body(call, x, arguments...)` for the group's background thread.
template <typename Body, typename... Arguments>
auto run_async(std::string_view name, const Group& group, Body body, const at::Tensor& x,
               const Arguments&... arguments) {
  using Result = std::invoke_result_t<Body, CallContext&, at::Tensor, Arguments...>;
  // The autograd graph of `x` may own the group. If the background thread dropped the last
  // reference to it, that thread would have to join itself.
  const at::Tensor input = x.defined() && x.requires_grad() ? x.detach() : x;
  return Pending<Result>(group.communicator().start(name, input, [=](CallContext& call) {
    return std::vector<at::Tensor>{body(call, input, arguments...)};
  }));
}

// These check an argument, and add it to the signature that the ranks compare.

void describe(CallContext& call, const at::Tensor& x);
/// For a shard, whose length along `dim` may differ by rank. Returns `dim` counted from the front.
int64_t describe_shard(CallContext& call, const at::Tensor& x, int64_t dim);
void describe_partition(CallContext& call, const Partition& partition);
void describe_root(CallContext& call, int64_t root);

// These all-gather lengths, on the host.

/// Every rank's `numbers`, one rank after another. Rank r gives `counts[r]` of them.
std::vector<int64_t> gather_numbers(CallContext& call, at::IntArrayRef numbers,
                                    at::IntArrayRef counts);
std::vector<int64_t> gather_number(CallContext& call, int64_t number);
/// `given`, checked against this rank's `length`; or, without it, every rank's `length`.
Partition partition_to_join(CallContext& call, const OptionalPartition& given, int64_t length);

// These bring tensors to and from the form that transports take. Tensors travel in row-major order
// whatever their strides, so the ranks need not agree on strides.

/// Whether a transport can use the memory of `x` as it is.
bool is_dense(const at::Tensor& x);
/// `x` itself if it is dense, and otherwise a dense copy.
at::Tensor dense(const at::Tensor& x);
at::Tensor in_format(const at::Tensor& x, at::MemoryFormat format);
void check_writable(const at::Tensor& x);
/// Finishes an in-place call by copying `result` into `x`, unless they are the same tensor.
at::Tensor write_back(const at::Tensor& x, const at::Tensor& result);

/// `shape`, with `length` along `dim`.
at::DimVector with_length(at::IntArrayRef shape, int64_t dim, int64_t length);
/// How many values that shape has.
int64_t values_with_length(at::IntArrayRef shape, int64_t dim, int64_t length);
/// One length for each rank: `length` for `root`, and 0 for the others.
std::vector<int64_t> root_only_lengths(int root, int64_t length, int ranks);

}  // namespace shardwise::detail
