// A send and its receive are one checked broadcast on a group of just those two ranks. So the
// transports need no path of their own for them, and two sends or two receives are a mismatch.

#include "parallel/collectives/point_to_point.h"

#include <ATen/Functions.h>
#include <c10/util/accumulate.h>

#include "memory/pooled_tensor.h"
#include "parallel/collectives/all_to_all.h"
#include "parallel/collectives/broadcast.h"
#include "parallel/collectives/call_steps.h"
#include "parallel/collectives/tensor_metadata.h"
#include "parallel/collectives/windows.h"
#include "shardwise/parallel/collectives.h"
#include "transport/streams.h"

namespace shardwise {

using at::Tensor;

namespace detail {
namespace {

/// What comes before each tensor of a transfer. A transfer of no tensors has one too.
struct TransferHeader {
  int64_t count;  // of all the transfer's tensors
  bool is_defined;
  bool requires_grad;
  TensorMetadata tensor;
};

std::vector<TransferHeader> headers_of(const std::vector<Tensor>& tensors) {
  std::vector<TransferHeader> headers;
  headers.reserve(tensors.size());
  for (const Tensor& x : tensors) {
    headers.push_back({std::ssize(tensors), x.defined(), x.defined() && x.requires_grad(),
                       x.defined() ? TensorMetadata::of(x) : TensorMetadata{}});
  }
  return headers;
}

/// `offset` as a number of steps forward, from 0 to `ranks` - 1.
int steps_forward(int offset, int ranks) { return (offset % ranks + ranks) % ranks; }

/// The group of this rank and `peer`. No other rank can be told of a wrong `peer`.
Group pair_with(int peer, const Group& group, std::string_view operation) {
  const auto refuse = [&](const auto&... problem) {
    throw Error(concat(group.communicator().error_prefix(operation, {}), ": ", problem...));
  };
  if (peer < 0 || peer >= group.size()) {
    refuse("rank ", peer, " is not in this group of ", group.size(),
           "; give a rank within the group, not a world rank");
  }
  if (peer == group.rank()) refuse("rank ", peer, " of the group is this rank itself");
  return subgroup(group, {std::min(peer, group.rank()), std::max(peer, group.rank())});
}

}  // namespace

Group subgroup(const Group& group, const std::vector<int>& ranks, const std::string& purpose) {
  if (std::ssize(ranks) == group.size() && purpose.empty()) return group;
  if (ranks.size() == 1) return {};
  return Group(group.communicator().subgroup(ranks, purpose.empty() ? "ranks" : purpose));
}

std::vector<Tensor> transfer(CallContext& call, int sender, const std::vector<Tensor>& tensors,
                             const std::string& about) {
  const std::vector<int>& ranks = call.communicator.members().ranks;
  call.signature.compared_as = "transfer";
  call.signature.contents = concat(about, about.empty() ? "" : " ", "from rank ", ranks[sender],
                                   " to rank ", ranks[1 - sender]);
  const std::vector<TransferHeader> headers = headers_of(tensors);
  std::vector<Tensor> received;
  int64_t count = 1;
  for (int64_t i = 0; i < count; ++i) {
    const Tensor bytes = bytes_of_value(headers.empty() ? TransferHeader{} : headers[i]);
    // It is compared whatever `check_calls` says, since two sends would lose both messages.
    call.host().broadcast(i == 0 ? call.signature.fingerprint() : kUnchecked, bytes, sender);
    const auto& header = *static_cast<const TransferHeader*>(bytes.const_data_ptr());
    count = header.count;
    if (call.rank() != sender && count > 0) received.emplace_back();
    if (!header.is_defined) continue;
    if (call.rank() == sender) {
      const Tensor& x = tensors[i];
      if (x.is_cuda()) mark_used_on(x, current_stream(x.device()));
      broadcast_(call, x, sender);
      continue;
    }
    const Tensor like = at::empty({0}, header.tensor.options(call));
    received.back() =
        broadcast_(call, new_result(like, header.tensor.sizes(), header.tensor.format), sender);
    if (header.requires_grad) received.back().set_requires_grad(true);
  }
  return received;
}

// The tensors travel as bytes, in an all-to-all in which each rank has one partner each way.
Tensor shift(CallContext& call, const Tensor& x, int offset) {
  const int size = call.size();
  const int steps = steps_forward(offset, size);
  const Tensor own = bytes_of_value(TensorMetadata::of(x));
  call.signature.contents = concat("on ", x.device().type());
  if (call.signature.operation != "send_recv")
    call.signature.contents += concat(", by ", steps, " modulo ", size);
  const Tensor table = at::empty({size * own.numel()}, at::kByte);
  call.host().all_gather(call.signature.fingerprint(), own, table,
                         {0, std::vector<int64_t>(size, own.numel())});
  const auto* all = static_cast<const TensorMetadata*>(table.const_data_ptr());
  const auto bytes_of_rank = [&](int rank) {
    return c10::multiply_integers(all[rank].sizes()) *
           static_cast<int64_t>(at::elementSize(all[rank].dtype));
  };
  const auto only = [&](int rank, int64_t length) {
    return Partition::from_sizes(root_only_lengths(rank, length, size));
  };
  int64_t longest = 0;
  for (int rank = 0; rank < size; ++rank) longest = std::max(longest, bytes_of_rank(rank));
  const int from = (call.rank() + size - steps) % size;
  const Tensor bytes =
      all_to_all(call, dense(x).as_strided({x.numel()}, {1}).view(at::kByte),
                 {0, 0, only((call.rank() + steps) % size, bytes_of_rank(call.rank())),
                  only(from, bytes_of_rank(from)), longest});
  const Tensor values = at::empty({0}, x.options().dtype(all[from].dtype))
                            .set_(bytes.storage(), 0, all[from].sizes());
  return in_format(values, all[from].format);
}

}  // namespace detail

void send(const Tensor& x, int to, const Group& group) {
  detail::pair_with(to, group, "send")
      .communicator()
      .run("send", detail::value_bytes(x), [&](detail::CallContext& call) {
        detail::check_tensor(x);
        detail::transfer(call, call.rank(), {x.detach()});
      });
}

Tensor recv(int from, const Group& group) {
  return detail::pair_with(from, group, "recv")
      .communicator()
      .run("recv", 0, [](detail::CallContext& call) {
        return detail::transfer(call, 1 - call.rank(), {}).front();
      });
}

Tensor send_recv(const Tensor& x, int peer, const Group& group) {
  const Group pair = peer == group.rank() ? Group() : detail::pair_with(peer, group, "send_recv");
  return detail::run_sync("send_recv", pair, detail::shift, x, 1);
}

Tensor shift(const Tensor& x, int offset, const Group& group) {
  return detail::run_sync("shift", group, detail::shift, x, offset);
}

}  // namespace shardwise
