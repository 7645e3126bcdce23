// A pipeline in which one stage goes wrong.

#include <c10/util/ScopeExit.h>

#include "scenarios/scenario.h"

namespace {

using Tensors = std::vector<torch::Tensor>;

// FAULT RANK PASS DELAY ROWS: that rank goes wrong in its PASS-th forward or backward pass. The
// signal of "kill" or "stop" comes DELAY microseconds later, whatever the rank is doing by then.
SCENARIO(faulty_stage) {
  say("process ", getpid());
  const auto last_words = c10::make_scope_exit([] { say_time("groups gone"); });
  const sw::ProcessGroupManager groups(layout);
  const std::string& fault = arguments.at(0);
  int passes_left =
      groups.world().rank() == std::stoi(arguments.at(1)) ? std::stoi(arguments.at(2)) : -1;
  const auto count_pass = [&] {
    if (passes_left-- != 0) return;
    if (fault == "throw") {
      say_time("fault");
      throw std::runtime_error("planted");
    }
    signal_soon(fault == "stop" ? SIGSTOP : SIGKILL, std::stoi(arguments.at(3)));
  };

  torch::nn::Module model;
  const torch::Tensor tied = model.register_parameter("tied", torch::ones({}));
  const int stages = groups.pipeline().size();
  std::vector<sw::PipelineLayer> layers;
  for (int i = 0; i < stages; ++i) {
    auto linear = model.register_module(c10::str(i), sw::Linear(16, 16));
    const auto forward = [&, linear, i](const Tensors& in, const sw::MicroBatch& batch) {
      count_pass();
      const torch::Tensor y = linear->forward(i == 0 ? batch.tensors[0] * tied : in[0]);
      y.register_hook([&](const torch::Tensor&) { count_pass(); });
      return Tensors{i + 1 == stages ? y.sum() * tied : y};
    };
    layers.push_back({{c10::str(i)}, forward});
  }
  for (auto* end : {&layers.front(), &layers.back()}) end->modules.emplace_back("tied");
  const sw::Pipeline pipeline(model, layers, groups);
  model.to(groups.device());
  const auto rows = torch::ones({std::stoi(arguments.at(4)), 16}, groups.device());
  for (;;) {
    pipeline.forward_backward(std::vector<sw::MicroBatch>(5, {{rows}}), {1});
    sw::sync_gradients(model, groups);
    model.zero_grad();
  }
}

}  // namespace
