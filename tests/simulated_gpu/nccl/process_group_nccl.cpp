// The simulated NCCL's collectives.

#include <ATen/ATen.h>
#include <torch/csrc/cuda/nccl.h>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "simulated_gpu/nccl/communicator.h"

std::uint64_t torch::cuda::nccl::version() {
  return uint64_t{NCCL_MAJOR} << 32 | uint64_t{NCCL_MINOR} << 16 | uint64_t{NCCL_PATCH};
}

namespace c10d {
namespace {

using at::Tensor;
using Exchange = simulated::Communicator::Exchange;
using Tensors = std::vector<Tensor>;

const Tensor& only(const Tensors& tensors) {
  TORCH_CHECK(tensors.size() == 1, "simulated NCCL: it takes one tensor a call");
  return tensors[0];
}

ReduceOp::RedOpType checked_op(const ReduceOp& op, const Tensor& x) {
  const bool exists = op == ReduceOp::SUM || op == ReduceOp::PRODUCT || op == ReduceOp::MIN ||
                      op == ReduceOp::MAX || (op == ReduceOp::AVG && x.dtype() != at::kBool);
  TORCH_CHECK(exists, "simulated NCCL: it has no reduction ", int{op.op_}, " for ", x.dtype());
  return op.op_;
}

/// Leaves the reduction of every rank's `parts[rank]` in `out`. As in a ring, the order starts
/// after this rank, and each step rounds to the tensors' dtype. A minimum or maximum drops a NaN.
bool reduce_part(const Tensors& parts, const Tensor& out, int rank, ReduceOp::RedOpType op,
                 const Exchange& exchange) {
  const auto size = std::ssize(parts);
  const Tensors rows = at::empty({size, out.numel()}, out.options()).unbind();
  rows[rank].copy_(parts[rank]);
  if (!exchange(parts, rows)) return false;
  Tensor total = rows[(rank + 1) % size];
  for (int64_t step = 2; step <= size; ++step) {
    const Tensor& next = rows[(rank + step) % size];
    if (op == ReduceOp::SUM || op == ReduceOp::AVG) total.add_(next);
    if (op == ReduceOp::PRODUCT) total.mul_(next);
    if (op == ReduceOp::MIN) total = at::fmin(total, next);
    if (op == ReduceOp::MAX) total = at::fmax(total, next);
  }
  out.copy_(op == ReduceOp::AVG ? total / size : total);
  return true;
}

/// Without `sizes`, the parts are equal.
Tensors parts_of(const Tensor& flat, int64_t rows, const std::vector<int64_t>& sizes, int ranks) {
  if (sizes.empty() || flat.numel() == 0) return flat.tensor_split(ranks);
  return flat.view({rows, -1}).split_with_sizes(sizes);
}

void check_sizes(const Tensor& x, const std::vector<int64_t>& sizes, int ranks) {
  const bool fit = sizes.empty()
                       ? x.size(0) % ranks == 0
                       : std::ssize(sizes) == ranks && c10::sum_integers(sizes) == x.size(0);
  TORCH_CHECK(fit, "simulated NCCL: the split sizes do not fit the tensor");
}

}  // namespace

ProcessGroupNCCL::ProcessGroupNCCL(c10::intrusive_ptr<Store> store, int rank, int size,
                                   const c10::intrusive_ptr<Options>& options)
    : Backend(rank, size),
      communicator_(std::make_shared<simulated::Communicator>(std::move(store), rank, size,
                                                              options->timeout)) {}

ProcessGroupNCCL::~ProcessGroupNCCL() {
  if (communicator_->is_closed()) return;
  TORCH_WARN("simulated NCCL: a process group was neither shut down nor aborted");
  communicator_->abort();
}

void ProcessGroupNCCL::eagerConnectSingleDevice(at::Device device) {
  communicator_->connect(device);
}

ErrorType ProcessGroupNCCL::getError() { return communicator_->error(); }

void ProcessGroupNCCL::abort() { communicator_->abort(); }

void ProcessGroupNCCL::shutdown() { communicator_->shut_down(); }

auto ProcessGroupNCCL::allreduce(Tensors& tensors, const AllreduceOptions& options) -> WorkPointer {
  const Tensor& x = only(tensors);
  const auto op = checked_op(options.reduceOp, x);
  return communicator_->launch(
      "nccl:all_reduce", op, x, x, options.asyncOp,
      [op, rank = rank_, size = size_](const Tensor&, const Tensor& out, const Exchange& exchange) {
        const Tensors parts = out.tensor_split(size);
        if (!reduce_part(parts, parts[rank], rank, op, exchange)) return;
        exchange(Tensors(size, parts[rank]), parts);
      });
}

auto ProcessGroupNCCL::broadcast(Tensors& tensors, const BroadcastOptions& options) -> WorkPointer {
  const Tensor& x = only(tensors);
  const auto root = static_cast<int>(options.rootRank);
  TORCH_CHECK(root >= 0 && root < size_, "simulated NCCL: there is no rank ", root);
  return communicator_->launch("nccl:broadcast", root, x, x, options.asyncOp,
                               [root, rank = rank_, size = size_](const Tensor&, const Tensor& out,
                                                                  const Exchange& exchange) {
                                 Tensors received(size);
                                 received[root] = out;
                                 exchange(Tensors(size, rank == root ? out : Tensor()), received);
                               });
}

auto ProcessGroupNCCL::_allgather_base(Tensor& out, Tensor& in, const AllgatherOptions& options)
    -> WorkPointer {
  TORCH_CHECK(in.numel() * size_ == out.numel(), "simulated NCCL: the parts must be equal");
  return communicator_->launch(
      "nccl:_all_gather_base", 0, in, out, options.asyncOp,
      [rank = rank_, size = size_](const Tensor& in, const Tensor& out, const Exchange& exchange) {
        const Tensors parts = out.tensor_split(size);
        if (exchange(Tensors(size, in), parts)) parts[rank].copy_(in);
      });
}

auto ProcessGroupNCCL::_reduce_scatter_base(Tensor& out, Tensor& in,
                                            const ReduceScatterOptions& options) -> WorkPointer {
  TORCH_CHECK(out.numel() * size_ == in.numel(), "simulated NCCL: the parts must be equal");
  const auto op = checked_op(options.reduceOp, in);
  return communicator_->launch("nccl:_reduce_scatter_base", op, in, out, options.asyncOp,
                               [op, rank = rank_, size = size_](const Tensor& in, const Tensor& out,
                                                                const Exchange& exchange) {
                                 reduce_part(in.tensor_split(size), out, rank, op, exchange);
                               });
}

auto ProcessGroupNCCL::alltoall_base(Tensor& out, Tensor& in, std::vector<int64_t>& out_sizes,
                                     std::vector<int64_t>& in_sizes, const AllToAllOptions& options)
    -> WorkPointer {
  check_sizes(in, in_sizes, size_);
  check_sizes(out, out_sizes, size_);
  return communicator_->launch(
      "nccl:all_to_all", 0, in, out, options.asyncOp,
      [in_rows = in.size(0), out_rows = out.size(0), in_sizes, out_sizes, rank = rank_,
       size = size_](const Tensor& in, const Tensor& out, const Exchange& exchange) {
        const Tensors sent = parts_of(in, in_rows, in_sizes, size);
        const Tensors received = parts_of(out, out_rows, out_sizes, size);
        if (exchange(sent, received)) received[rank].flatten().copy_(sent[rank].flatten());
      });
}

}  // namespace c10d
