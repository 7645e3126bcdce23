// Jobs in which something happens while NCCL's kernels are still on the GPU.

#include "scenarios/scenario.h"
#include "support/gpu.h"

namespace {

/// Connects the group's communicator, which makes the host wait, and returns a tensor for later.
torch::Tensor connect(const sw::Group& group, c10::Device device) {
  torch::Tensor x = torch::ones({4}, device);
  sw::all_reduce(x, group).cpu();
  return x;
}

/// Reads the result, and says what it is if the job has not failed.
void say_result(const torch::Tensor& result, const sw::ProcessGroupManager& groups) {
  const auto value = result[0].item<float>();
  sw::barrier(groups.world());
  say("result ", value);
}

// HOW SECONDS: rank 1 makes a call whose kernel will start only after SECONDS, and then goes wrong,
// unless HOW is "return".
SCENARIO(late_kernel) {
  const sw::ProcessGroupManager groups(layout);
  torch::Tensor x = connect(groups.world(), groups.device());
  if (groups.world().rank() == 1) keep_gpu_busy(std::stod(arguments.at(1)));
  sw::all_reduce_(x, groups.world());
  say("launched");
  if (groups.world().rank() == 1) go_wrong(arguments.at(0));
  say_result(x, groups);
}

// Rank 0 broadcasts and ends, a second before rank 1's GPU gets to that call.
SCENARIO(root_leaves) {
  const sw::ProcessGroupManager groups(layout);
  const torch::Tensor x = connect(groups.world(), groups.device()) * (7 - groups.world().rank());
  if (groups.world().rank() == 1) keep_gpu_busy(2);
  sw::broadcast_(x, 0, groups.world());
  say("result ", x[0].item<float>());
}

// WHAT: with `check_calls: false`, the two ranks differ in the "order" of two groups, or in "size".
SCENARIO(unchecked_mistake) {
  const sw::ProcessGroupManager groups(layout);
  const torch::Tensor x = connect(groups.world(), groups.device());
  const torch::Tensor y = connect(groups.data(), groups.device());
  const bool is_first = groups.world().rank() == 0;
  if (arguments.at(0) == "size") {
    return say_result(sw::all_reduce(is_first ? x : x.repeat(2), groups.world()), groups);
  }
  const auto one = sw::all_reduce_async_(x, is_first ? groups.world() : groups.data());
  const auto other = sw::all_reduce_async_(y, is_first ? groups.data() : groups.world());
  say_result(one.wait() + other.wait(), groups);
}

}  // namespace
