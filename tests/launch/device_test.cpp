#include "launch/device.h"

#include "shardwise/errors.h"
#include "support/errors.h"

namespace {

using shardwise::Layout;
using shardwise::detail::Gpus;

constexpr Gpus kCpuBuild = {false, false, 0};
constexpr Gpus kNoGpu = {true, true, 0};
constexpr Gpus kFourGpus = {true, true, 4};

std::string chosen(const Layout& layout, const Gpus& gpus, int local_rank = 2) {
  const c10::Device device = choose_device(layout, local_rank, gpus);
  return device.str() + (uses_nccl(layout, device, gpus) ? " nccl" : "");
}

TEST(Device, AutoBindsEachRankToItsGpu) {
  EXPECT_EQ(chosen({}, kFourGpus), "cuda:2 nccl");
  EXPECT_EQ(chosen({}, {true, true, 1}), "cuda:0 nccl");  // a launcher that shows each rank one
  EXPECT_EQ(chosen({.device = "cuda:3"}, kFourGpus), "cuda:3 nccl");
  EXPECT_EQ(chosen({.backend = "gloo"}, kFourGpus), "cuda:2");
  EXPECT_EQ(chosen({}, {true, false, 4}), "cuda:2");
  EXPECT_EQ(chosen({.backend = "shm"}, kFourGpus), "cpu");
  EXPECT_EQ(chosen({.device = "cpu"}, kFourGpus), "cpu");
  EXPECT_EQ(chosen({}, kNoGpu), "cpu");
  EXPECT_EQ(chosen({}, kCpuBuild), "cpu");
}

TEST(Device, WhatIsLackingIsNamed) {
  const auto refusal = [](const Layout& layout, const Gpus& gpus) {
    return error_of<shardwise::ConfigError>([&] { chosen(layout, gpus); });
  };
  EXPECT_THAT(refusal({.device = "cuda"}, kCpuBuild), Mentions("`device: cuda`", "CPU build"));
  EXPECT_THAT(refusal({.backend = "nccl"}, kNoGpu), Mentions("`backend: nccl`", "none is visible"));
  EXPECT_THAT(refusal({.backend = "nccl"}, {true, false, 4}), Mentions("this build lacks"));
  EXPECT_THAT(refusal({.device = "cuda:4"}, kFourGpus), Mentions("cuda:4", "cuda:3"));
}

}  // namespace
