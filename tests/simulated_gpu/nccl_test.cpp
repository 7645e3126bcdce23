// What the simulated NCCL does with one rank. tests/transport/liveness/failure_test.cpp shows that
// it hangs on a mismatch, a wrong order and a dead peer.

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "support/gpu.h"
#include "support/tensors.h"

namespace {

class SimulatedNccl : public testing::Test {
 protected:
  void TearDown() override { backend->shutdown(); }

  auto all_reduce(const Tensor& x, c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM) {
    std::vector<Tensor> tensors = {x};
    c10d::AllreduceOptions options;
    options.reduceOp = op;
    return backend->allreduce(tensors, options);
  }

  const Tensor ones = torch::ones({2, 2}, c10::kCUDA);
  const c10::intrusive_ptr<c10d::ProcessGroupNCCL> backend =
      c10::make_intrusive<c10d::ProcessGroupNCCL>(c10::make_intrusive<c10d::HashStore>(), 0, 1,
                                                  c10d::ProcessGroupNCCL::Options::create());
};

TEST_F(SimulatedNccl, RefusesWhatNcclDoesNotHave) {
  const auto error = [&](const Tensor& x, auto... op) {
    return error_of<c10::Error>([&] { all_reduce(x, op...); });
  };
  EXPECT_THAT(error(ones.cpu()), Mentions("must be CUDA"));
  EXPECT_THAT(error(ones.t()), Mentions("must be contiguous"));
  EXPECT_THAT(error(ones.to(torch::kShort)), Mentions("no dtype Short"));
  EXPECT_THAT(error(ones.to(torch::kInt), c10d::ReduceOp::BOR), Mentions("no reduction"));
  EXPECT_THAT(error(ones.to(torch::kBool), c10d::ReduceOp::AVG), Mentions("no reduction"));
}

TEST_F(SimulatedNccl, ACallAndItsWaitReturnBeforeTheKernelRuns) {
  keep_gpu_busy(1);
  const auto work = all_reduce(ones);
  EXPECT_THAT(error_of<c10::Error>([&] { ones.neg(); }), Mentions("nccl:all_reduce writes"));
  work->wait();
  EXPECT_FALSE(work->isCompleted());
  EXPECT_SAME(ones, torch::ones({2, 2}));
  EXPECT_TRUE(work->isCompleted());
}

}  // namespace
