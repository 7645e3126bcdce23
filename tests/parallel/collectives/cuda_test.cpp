// What only a GPU can show. These tests have an instance only when the device under test is one.

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "support/gpu.h"
#include "support/ranks.h"

namespace {

using Streams = OnEachGroup;
ON_GPUS(Streams, true);

c10::Stream new_stream() {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(shared_groups().device());
}

/// Ones, which the current stream gets to only after a while.
Tensor slow_ones() {
  keep_gpu_busy(0.05);
  return torch::ones({4096}, doubles());
}

TEST_P(Streams, CallsFollowTheCurrentStream) {
  const c10::StreamGuard producer(new_stream());
  const Tensor expected = torch::full({4096}, size, torch::kDouble);
  EXPECT_SAME(sw::all_reduce(slow_ones(), group), expected);
  const auto pending = sw::all_reduce_async(slow_ones(), group);
  const c10::StreamGuard consumer(new_stream());
  EXPECT_SAME(pending.wait(), expected);
}

using Nccl = OnEachGroup;
ON_GPUS(Nccl, world().backend() == "nccl");

TEST_P(Nccl, ALayersStepNeverWaitsForTheGpu) {
  torch::nn::Sequential model(
      sw::ColumnParallelLinear(sw::ColumnParallelLinearOptions(5, 13).sequence_dim(0), group),
      sw::RowParallelLinear(sw::RowParallelLinearOptions(13, 5).sequence_dim(0), group));
  model->to(doubles().device(), torch::kDouble);
  const Tensor x = random_tensor({rank + 1, 5}, rank).requires_grad_();
  const auto step = [&] { sw::reduce_from(model->forward(x).sum(), group).backward(); };
  step();  // connects
  EXPECT_EQ(count_host_waits(step), 0);
  EXPECT_EQ(count_host_waits([&] { x.grad().cpu(); }), 1);  // so a wait would have been seen
}

}  // namespace
