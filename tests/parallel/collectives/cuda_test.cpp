// What only a GPU can show. These tests have an instance only when the device under test is one.

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include "support/ranks.h"

namespace {

std::vector<std::string> groups_if(bool wanted) {
  return wanted && shared_groups().device().is_cuda() ? group_names() : std::vector<std::string>{};
}

using Streams = OnEachGroup;
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Streams);
INSTANTIATE_ON(Streams, groups_if(true));

/// Ones, which the current stream gets to only after a good deal of other work.
Tensor slow_ones() {
  Tensor x = torch::eye(4096, doubles().dtype(torch::kFloat));
  for (int i = 0; i < 20; ++i) x = x.mm(x);
  return x.diagonal().to(torch::kDouble);
}

TEST_P(Streams, CallsFollowTheCurrentStream) {
  const c10::cuda::CUDAStreamGuard producer(c10::cuda::getStreamFromPool());
  const Tensor expected = torch::full({4096}, size, torch::kDouble);
  EXPECT_SAME(sw::all_reduce(slow_ones(), group), expected);
  const auto pending = sw::all_reduce_async(slow_ones(), group);
  const c10::cuda::CUDAStreamGuard consumer(c10::cuda::getStreamFromPool());
  EXPECT_SAME(pending.wait(), expected);
}

using Nccl = OnEachGroup;
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Nccl);
INSTANTIATE_ON(Nccl, groups_if(world().backend() == "nccl"));

TEST_P(Nccl, ALayersStepNeverWaitsForTheGpu) {
  torch::nn::Sequential model(
      sw::ColumnParallelLinear(sw::ColumnParallelLinearOptions(5, 13).sequence_dim(0), group),
      sw::RowParallelLinear(sw::RowParallelLinearOptions(13, 5).sequence_dim(0), group));
  model->to(doubles().device(), torch::kDouble);
  const Tensor x = random_tensor({rank + 1, 5}, rank).requires_grad_();
  const auto step = [&] { sw::reduce_from(model->forward(x).sum(), group).backward(); };
  step();  // connects

  auto& state = c10::cuda::warning_state();
  state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR);
  EXPECT_NO_THROW(step());
  EXPECT_THROW(x.grad().cpu(), c10::Error);  // so a wait would have been seen
  state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED);
}

}  // namespace
