#include <torch/csrc/autograd/profiler_kineto.h>

#include <fstream>
#include <thread>

#include "support/process.h"
#include "support/ranks.h"

namespace {

class Counters : public OnEachGroup {};
WITH_PEERS(Counters);

TEST_P(Counters, CountCallsAndBytes) {
  const auto before = group.counters();
  sw::all_reduce(random_tensor({5}, 1), group);
  sw::all_gather_async(random_tensor({rank, 2}, 1), 0, group).wait();
  sw::barrier(group);
  EXPECT_EQ(group.counters().calls - before.calls, 3);
  EXPECT_EQ(group.counters().bytes - before.bytes, 8 * (5 + 2 * rank));
}

TEST_P(Counters, TheTimeThatALateRankCostsIsWaitingTime) {
  sw::barrier(group);
  const auto start = std::chrono::steady_clock::now();
  const double before = group.counters().waiting_seconds;
  if (rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(400));
  sw::barrier(group);
  const double waited = group.counters().waiting_seconds - before;
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  EXPECT_LE(waited, spent.count() - (rank == 0 ? 0.4 : 0));
  EXPECT_GE(waited, rank == 0 ? 0 : spent.count() / 2);
}

TEST(BucketCounters, GradientBucketsCountForTheDataGroup) {
  const sw::ProcessGroupManager groups(test_layout());
  torch::nn::Linear model(100, 100);
  model->to(groups.device());
  const sw::DistributedDataParallel ddp(model, groups);
  const int64_t before = groups.data().counters().bytes;
  model(torch::ones({100}, groups.device())).sum().backward();
  // The gradients, and the 7 numbers with which the ranks compare their steps and parameters.
  EXPECT_EQ(groups.data().counters().bytes - before, world().size() > 1 ? 4 * 10'100 + 8 * 7 : 0);
}

TEST_P(Counters, LayersAndCallsAppearInTheProfilersTrace) {
  namespace profiler = torch::autograd::profiler;
  const sw::ProcessGroupManager groups(shared_groups().layout());
  torch::nn::Module model;
  auto layer =
      model.register_module("down", sw::RowParallelLinear(2 * size, 3, groups.group(GetParam())));
  model.to(doubles().device(), torch::kDouble);
  sw::sync_parameters(model, groups);

  const profiler::ProfilerConfig config(profiler::ProfilerState::KINETO);
  profiler::prepareProfiler(config, {profiler::ActivityType::CPU});
  profiler::enableProfiler(config, {profiler::ActivityType::CPU});
  sw::all_gather_async(layer->forward(random_tensor({5, 2}, 1))[0], 0, group).wait();
  const Scratch folder;
  profiler::disableProfiler()->save(folder.path() / "trace.json");

  std::stringstream trace;
  trace << std::ifstream(folder.path() / "trace.json").rdbuf();
  const auto span = [&](const std::string& name, int bytes) {
    return c10::str("shardwise::", name, " [", group.name(), ", ", bytes, " bytes]");
  };
  EXPECT_THAT(trace.str(),
              Mentions(span(c10::str("RowParallelLinear(", 2 * size, ", 3) `down`"), 80),
                       span("all_reduce", 120), span("all_gather", 24)));
}

}  // namespace
