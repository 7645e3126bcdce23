// A pipeline in which one stage goes wrong.

#include <c10/util/ScopeExit.h>

#include <thread>

#include "scenarios/scenario.h"

namespace {

using Tensors = std::vector<torch::Tensor>;

void say_now(const char* what) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  say(what, " at ", std::to_string(now.count()));
}

// FAULT RANK PASS DELAY ROWS: that rank goes wrong in its PASS-th forward or backward pass. The
// signal of "kill" or "stop" comes DELAY microseconds later, whatever the rank is doing by then.
SCENARIO(faulty_stage) {
  say("process ", getpid());
  const auto last_words = c10::make_scope_exit([] { say_now("groups gone"); });
  const sw::ProcessGroupManager groups(layout);
  const std::string& fault = arguments.at(0);
  int passes_left =
      groups.world().rank() == std::stoi(arguments.at(1)) ? std::stoi(arguments.at(2)) : -1;
  const auto count_pass = [&] {
    if (passes_left-- != 0) return;
    if (fault == "throw") {
      say_now("fault");
      throw std::runtime_error("planted");
    }
    std::thread([signal = fault == "stop" ? SIGSTOP : SIGKILL, delay = std::stoi(arguments.at(3))] {
      usleep(delay);
      say_now("fault");
      kill(getpid(), signal);
    }).detach();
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
