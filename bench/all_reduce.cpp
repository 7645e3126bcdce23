// Times a float32 all-reduce on shared memory beside c10d's own Gloo backend, in one run.

#include <shardwise/shardwise.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <CLI/CLI.hpp>

#include <chrono>
#include <cstdio>

#include "launch/store.h"
#include "transport/c10d/gloo_backend.h"

namespace sw = shardwise;

namespace {

using Contender = std::function<void(const torch::Tensor&)>;

/// Microseconds a call, on the slowest rank.
double time_calls(const Contender& contender, const torch::Tensor& x, int64_t calls,
                  const sw::Group& world) {
  sw::barrier(world);
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 0; i < calls; ++i) contender(x);
  const std::chrono::duration<double, std::micro> spent = std::chrono::steady_clock::now() - start;
  const auto each = torch::tensor(spent.count() / static_cast<double>(calls), torch::kDouble);
  return sw::all_reduce(each, world, sw::ReduceOp::Max).item<double>();
}

void check_result(const Contender& contender, int64_t values, const sw::Group& world) {
  const auto pattern = torch::arange(values).remainder(1021).to(torch::kFloat);
  const auto x = pattern * (world.rank() + 1);
  contender(x);
  TORCH_CHECK(x.equal(pattern * (world.size() * (world.size() + 1) / 2)), "a sum is wrong");
}

/// Each contender's median time. They take turns, since a shared machine's speed drifts.
std::vector<double> race(const std::vector<Contender>& contenders, int64_t bytes, int rounds,
                         const sw::Group& world) {
  const auto x = torch::zeros({bytes / 4});  // sums of zeros never overflow
  std::vector<int64_t> calls;
  for (const Contender& contender : contenders) {
    check_result(contender, x.numel(), world);
    calls.push_back(1 + static_cast<int64_t>(40'000 / time_calls(contender, x, 5, world)));
  }
  std::vector<std::vector<double>> times(contenders.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      times[i].push_back(time_calls(contenders[i], x, calls[i], world));
    }
  }
  std::vector<double> medians;
  for (auto& series : times) {
    std::sort(series.begin(), series.end());
    medians.push_back(series[series.size() / 2]);
  }
  return medians;
}

}  // namespace

int main(int argc, char** argv) try {
  int rounds = 9;
  CLI::App app("Times all-reduce on shared memory beside Gloo.");
  app.add_option("--rounds", rounds)->check(CLI::Range(1, 1000))->capture_default_str();
  CLI11_PARSE(app, argc, argv);

  const sw::ProcessGroupManager shm(sw::Layout{.backend = "shm", .device = "cpu"});
  const sw::ProcessGroupManager gloo(sw::Layout{.backend = "gloo", .device = "cpu"});
  const sw::Group& world = shm.world();
  if (world.size() < 2) throw std::runtime_error("start it on 2 or more ranks");
  const auto launch = sw::detail::detect_launch([](const char* name) { return std::getenv(name); });
  const auto bare = sw::detail::connect_gloo(
      c10::make_intrusive<c10d::PrefixStore>("bench", sw::detail::open_store(*launch, 60)),
      world.rank(), world.size(), "127.0.0.1", std::chrono::minutes(1));

  const std::vector<Contender> contenders = {
      [&](const torch::Tensor& x) { sw::all_reduce_(x, world); },
      [&](const torch::Tensor& x) {
        std::vector tensors = {x};
        bare->allreduce(tensors)->wait();
      },
      [&](const torch::Tensor& x) { sw::all_reduce_(x, gloo.world()); }};
  if (world.rank() == 0) {
    std::printf("all-reduce of float32 in place, %d ranks, median of %d rounds, microseconds\n",
                world.size(), rounds);
    std::printf("%10s %10s %12s %12s %14s\n", "KiB", "shm", "c10d Gloo", "Gloo / shm",
                "ours on Gloo");
  }
  for (int64_t bytes = 4 << 10; bytes <= 16 << 20; bytes *= 4) {
    const auto times = race(contenders, bytes, rounds, world);
    if (world.rank() != 0) continue;
    std::printf("%10ld %10.1f %12.1f %11.1fx %14.1f\n", bytes >> 10, times[0], times[1],
                times[1] / times[0], times[2]);
    std::fflush(stdout);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench: %s\n", error.what());
  return 1;
}
