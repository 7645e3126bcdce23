#include "shardwise/training/recompute.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>

#include "parallel/collectives/rng_state.h"
#include "shardwise/errors.h"
#include "training/end_of_backward.h"

namespace shardwise::detail {
namespace {

using torch::autograd::variable_list;

struct AutocastState {
  std::array<std::pair<bool, at::ScalarType>, 2> devices;
  bool cached;
  static constexpr std::array kDevices = {c10::kCPU, c10::kCUDA};

  static AutocastState current() {
    AutocastState state{{}, at::autocast::is_autocast_cache_enabled()};
    for (size_t i = 0; i < kDevices.size(); ++i) {
      state.devices[i] = {at::autocast::is_autocast_enabled(kDevices[i]),
                          at::autocast::get_autocast_dtype(kDevices[i])};
    }
    return state;
  }

  void restore() const {
    for (size_t i = 0; i < kDevices.size(); ++i) {
      at::autocast::set_autocast_enabled(kDevices[i], devices[i].first);
      at::autocast::set_autocast_dtype(kDevices[i], devices[i].second);
    }
    at::autocast::set_autocast_cache_enabled(cached);
  }
};

/// The default generators of the CPU and of the inputs' devices.
RngState rng_state_for(const variable_list& inputs) {
  std::vector<c10::Device> devices;
  for (const at::Tensor& input : inputs) devices.push_back(input.device());
  return RngState(devices);
}

struct Replay : torch::CustomClassHolder {
  Replay(TensorFunction function, const variable_list& inputs)
      : function(std::move(function)), rng_state(rng_state_for(inputs)) {
    // A cached cast of a weight would belong to the wrong graph, or to none.
    autocast.cached = false;
  }

  variable_list run(const variable_list& inputs) const {
    const auto restore = c10::make_scope_exit([now = AutocastState::current()] { now.restore(); });
    autocast.restore();
    return function(inputs);
  }

  variable_list run_again(const variable_list& inputs) {
    const auto restore = c10::make_scope_exit([now = rng_state_for(inputs)] { now.restore(); });
    rng_state.restore();
    const at::AutoGradMode with_grad(true);
    return run(inputs);
  }

  TensorFunction function;
  RngState rng_state;
  AutocastState autocast = AutocastState::current();
};

struct Recompute : torch::autograd::Function<Recompute> {
  /// `anchor` needs a gradient, so that backward comes here even if no input does.
  static variable_list forward(torch::autograd::AutogradContext* context, at::TensorList inputs,
                               const at::Tensor& /*anchor*/,
                               const c10::intrusive_ptr<Replay>& replay) {
    context->save_for_backward(inputs.vec());
    context->saved_data["replay"] = c10::IValue::make_capsule(replay);
    const auto versions = [&] {
      int64_t sum = 0;
      for (const at::Tensor& input : inputs) sum += input._version();
      return sum;
    };
    const int64_t before = versions();
    variable_list outputs = replay->run(inputs.vec());
    if (versions() != before) {
      throw Error(
          "recompute: the function changed an input in place, so it cannot be run again; clone the "
          "input first");
    }
    return outputs;
  }

  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& upstream) {
    const auto* needed = torch::autograd::get_current_graph_task_exec_info();
    if (c10::GradMode::is_enabled() || (needed != nullptr && !needed->empty())) {
      throw Error(
          "recompute: it cannot give higher derivatives, or gradients for chosen inputs; call "
          "plain backward(), or call the function directly");
    }
    variable_list inputs = context->get_saved_variables();
    for (at::Tensor& input : inputs) input = input.detach().requires_grad_(input.requires_grad());
    const auto replay =
        c10::static_intrusive_pointer_cast<Replay>(context->saved_data["replay"].toCapsule());
    const variable_list again = replay->run_again(inputs);

    variable_list outputs;
    variable_list gradients;
    for (size_t i = 0; i < again.size(); ++i) {
      if (!again[i].requires_grad()) continue;
      outputs.push_back(again[i]);
      gradients.push_back(upstream.at(i));
    }
    if (!outputs.empty()) nested_backward(outputs, gradients);
    variable_list results(inputs.size() + 2);
    for (size_t i = 0; i < inputs.size(); ++i) results[i] = inputs[i].grad();
    return results;
  }
};

}  // namespace

variable_list recompute_tensors(TensorFunction function, const variable_list& inputs) {
  const auto replay = c10::make_intrusive<Replay>(std::move(function), inputs);
  return Recompute::apply(at::TensorList(inputs), at::empty({0}).requires_grad_(), replay);
}

}  // namespace shardwise::detail
