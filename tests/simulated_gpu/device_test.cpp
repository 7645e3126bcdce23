// The simulated GPU must refuse what a real one refuses or gets wrong.

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <thread>

#include "support/gpu.h"
#include "support/tensors.h"

namespace {

const c10::Device kGpu(c10::kCUDA, 0);

c10::Stream new_stream() {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(kGpu);
}

/// Makes `waiting` wait for the current stream.
void follow_current_stream(c10::Stream waiting) {
  c10::Event event(c10::kCUDA);
  event.record(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(kGpu));
  event.block(waiting);
}

TEST(SimulatedGpu, ComputesAsTheCpuDoes) {
  const Tensor x = torch::randn({5, 7});
  const auto compute = [](const Tensor& a) {
    return a.t().mm(a).softmax(0).index_select(1, a[0].argsort());
  };
  const Tensor result = compute(x.to(kGpu));
  EXPECT_EQ(result.device(), kGpu);
  EXPECT_SAME(result, compute(x));
}

TEST(SimulatedGpu, MixingDevicesIsAnError) {
  const Tensor x = torch::ones({2}, kGpu);
  for (const Tensor& other : {torch::ones({2}), torch::ones({2}, c10::Device(c10::kCUDA, 1))}) {
    EXPECT_THAT(error_of<c10::Error>([&] { x.add(other); }), Mentions("same device"));
    EXPECT_THAT(error_of<c10::Error>([&] { other.dot(x); }), Mentions("same device"));
  }
  EXPECT_SAME(x + torch::ones({}), torch::full({2}, 2.0));  // a number may come from the CPU
  EXPECT_THAT(error_of<c10::Error>([&] { torch::stack({x[0], torch::ones({})}); }),
              Mentions("same device"));
}

TEST(SimulatedGpu, TheHostCannotReadItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const Tensor x = torch::ones({2}, kGpu);
  EXPECT_DEATH(std::cout << *x.data_ptr<float>(), "");
}

TEST(SimulatedGpu, BackwardRunsOnTheDevicesThread) {
  std::thread::id in_backward = std::this_thread::get_id();
  const Tensor y = torch::ones({2}, kGpu).requires_grad_() * 2;
  y.register_hook([&](const Tensor&) { in_backward = std::this_thread::get_id(); });
  y.sum().backward();
  EXPECT_NE(in_backward, std::this_thread::get_id());
}

TEST(SimulatedGpu, AStreamMustWaitForTheWriterAndForReaders) {
  const c10::Stream other = new_stream();
  const Tensor x = torch::ones({2}, kGpu);
  const auto on_other = [&](const auto& action) {
    const c10::StreamGuard guard(other);
    action();
  };
  EXPECT_THAT(error_of<c10::Error>([&] { on_other([&] { x.neg(); }); }),
              Mentions("aten::neg reads a tensor that aten::fill_ writes on another stream"));
  follow_current_stream(other);
  on_other([&] { x.neg(); });
  EXPECT_THAT(error_of<c10::Error>([&] { x.zero_(); }), Mentions("aten::neg reads on another"));
  other.synchronize();
  EXPECT_SAME(x.zero_(), torch::zeros({2}));
}

TEST(SimulatedGpu, MemoryThatAnotherStreamUsesMustBeRecorded) {
  const auto use_elsewhere_and_free = [](bool records) {
    const c10::Stream other = new_stream();
    const Tensor x = torch::ones({2}, kGpu);
    follow_current_stream(other);
    if (records) x.record_stream(other);
    const c10::StreamGuard guard(other);
    x.neg();
  };
  use_elsewhere_and_free(true);
  EXPECT_NO_THROW(torch::ones({2}, kGpu));
  use_elsewhere_and_free(false);
  EXPECT_THAT(error_of<c10::Error>([] { torch::ones({2}, kGpu); }), Mentions("record_stream"));
}

TEST(SimulatedGpu, CountsTheCallsThatMakeTheHostWait) {
  const Tensor x = torch::ones({2}, kGpu);
  EXPECT_EQ(count_host_waits([&] { x.sin().sum().masked_fill(x.gt(0), 0); }), 0);
  EXPECT_EQ(count_host_waits([&] { x.sum().item<float>(); }), 1);
  EXPECT_EQ(count_host_waits([&] { x.nonzero(); }), 1);
  EXPECT_EQ(count_host_waits([&] { x.index({x.gt(0)}); }), 1);
  EXPECT_EQ(count_host_waits([&] { x.cpu().to(kGpu); }), 2);
}

TEST(SimulatedGpu, HasAGeneratorOfItsOwn) {
  const auto draw = [](c10::Device device) {
    return torch::dropout(torch::ones({64}, device), 0.5, true);
  };
  torch::manual_seed(1);
  const Tensor on_gpu = draw(kGpu);
  const Tensor on_cpu = draw(c10::kCPU);
  torch::manual_seed(1);
  EXPECT_SAME(draw(c10::kCPU), on_cpu);
  EXPECT_SAME(draw(kGpu), on_gpu);
  EXPECT_FALSE(on_gpu.cpu().equal(on_cpu));
}

}  // namespace
