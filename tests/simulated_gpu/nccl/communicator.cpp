#include "simulated_gpu/nccl/communicator.h"

#include <ATen/record_function.h>
#include <c10/util/env.h>

#include <iostream>

#include "simulated_gpu/device/host_views.h"
#include "simulated_gpu/device/memory.h"

namespace simulated {
namespace {

using at::Tensor;

// What the values of TORCH_NCCL_ASYNC_ERROR_HANDLING make the watchdog do.
bool aborts(int handling) { return handling == 1 || handling == 2; }
bool ends_process(int handling) { return handling == 1 || handling == 3; }

void check_tensor(const Tensor& x) {
  TORCH_CHECK(x.is_cuda() && !x.is_sparse(), "simulated NCCL: Tensors must be CUDA and dense");
  TORCH_CHECK(x.is_contiguous(), "simulated NCCL: Tensors must be contiguous");
  constexpr std::array kDtypes = {at::kBool, at::kByte,     at::kChar,  at::kInt,   at::kLong,
                                  at::kHalf, at::kBFloat16, at::kFloat, at::kDouble};
  TORCH_CHECK(std::ranges::count(kDtypes, x.scalar_type()) == 1, "simulated NCCL: it has no dtype ",
              x.scalar_type());
}

class Work final : public c10d::Work {
 public:
  Work(int rank, const char* name, Tensor in, Tensor out, const VectorClock& end)
      : c10d::Work(rank, c10d::OpType::UNKNOWN, name),
        in_(std::move(in)),
        out_(std::move(out)),
        end_(end) {
    if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
  }

  bool isCompleted() override { return query(end_); }
  std::vector<Tensor> result() override { return {out_}; }

  /// The current stream waits, and not the host. It says nothing of success.
  bool wait(std::chrono::milliseconds) override {
    make_wait(current_stream(out_.device()), end_);
    in_.reset();
    return true;
  }

 private:
  Tensor in_;   // until `wait`
  Tensor out_;  // for as long as this object lives
  VectorClock end_;
};

Tensor flat_on_host(const Tensor& x) {
  const at::DisableRecordFunctionGuard not_the_programs_call;
  return host_view(x).as_strided({x.numel()}, {1});
}

}  // namespace

Communicator::Communicator(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                           std::chrono::milliseconds timeout)
    : store_(std::move(store)),
      rank_(rank),
      size_(size),
      timeout_(timeout),
      error_handling_(
          std::stoi(c10::utils::get_env("TORCH_NCCL_ASYNC_ERROR_HANDLING").value_or("3"))) {
  TORCH_CHECK(device_count() > 0, "simulated NCCL: there is no GPU");
}

void Communicator::connect(c10::Device device) {
  if (stream_) {
    TORCH_CHECK(device == stream_->device(), "simulated NCCL: a tensor is on ", device,
                ", but the communicator is on ", stream_->device());
    return;
  }
  const std::string host = c10::utils::get_env("NCCL_HOSTID").value_or("");
  sockets_.emplace(*store_, rank_, size_, c10::str(host, " ", device));
  stream_ = next_pool_stream(device);
}

c10::intrusive_ptr<c10d::Work> Communicator::launch(const char* name, int detail, const Tensor& in,
                                                    const Tensor& out, bool async_op, Body body) {
  TORCH_CHECK(!closed_, "simulated NCCL: the communicator was aborted on rank ", rank_);
  for (const Tensor& x : {in, out}) {
    check_tensor(x);
    connect(x.device());
  }
  TORCH_CHECK(in.dtype() == out.dtype(), "simulated NCCL: the tensors have different dtypes");
  const c10::Stream current = current_stream(in.device());
  const c10::Stream stream = async_op ? *stream_ : current;
  make_wait(stream, clock_of(current));
  Kernel kernel(name, stream);
  kernel.use(in, /*writes=*/false);
  kernel.use(out, /*writes=*/true);
  last_launch_ = kernel.launch();

  const auto stop = [self = shared_from_this(), start = std::chrono::steady_clock::now()] {
    if (std::chrono::steady_clock::now() - start > self->timeout_) self->on_timeout();
    return self->is_closed();
  };
  const Exchange exchange = [this, stop, call = c10::str(name, detail)](auto sent, auto received) {
    return sockets_->exchange(call, sent, received, stop);
  };
  queue_kernel(kernel.launch(),
               [body = std::move(body), in = flat_on_host(in), out = flat_on_host(out), exchange] {
                 const c10::InferenceMode either_kind_of_tensor;
                 body(in, out, exchange);
               });
  const auto work = c10::make_intrusive<Work>(rank_, name, in, out, clock_of(stream));
  return async_op ? work : nullptr;
}

void Communicator::on_timeout() {
  if (error_.exchange(c10d::ErrorType::TIMEOUT) != c10d::ErrorType::SUCCESS) return;
  std::cerr << "simulated NCCL: the watchdog caught a timeout on rank " << rank_ << std::endl;
  if (aborts(error_handling_)) abort();
  if (ends_process(error_handling_)) std::abort();
}

void Communicator::shut_down() {
  if (last_launch_) await_queued(*last_launch_);
  closed_ = true;
}

}  // namespace simulated
