#include "training/replay.h"

#include <ATen/Functions.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/util/ScopeExit.h>

#include "layers/dropout_scope.h"
#include "layers/versions.h"
#include "parallel/groups/call_signature.h"
#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr std::array kAutocastDevices = {c10::kCPU, c10::kCUDA};

/// The default generators of the CPU, of the inputs' devices and of the current GPU, which the
/// function may use for tensors that it captures.
RngState rng_state_for(const std::vector<at::Tensor>& inputs) {
  std::vector<c10::Device> devices;
  devices.reserve(inputs.size());
  for (const at::Tensor& input : inputs) devices.push_back(input.device());
  const auto& cuda = at::detail::getCUDAHooks();
  if (cuda.hasCUDA() && cuda.hasPrimaryContext(cuda.current_device())) {
    devices.emplace_back(c10::kCUDA, cuda.current_device());
  }
  return RngState(devices);
}

}  // namespace

ThreadSettings::ThreadSettings()
    : caches_casts_(at::autocast::is_autocast_cache_enabled()), dropout_splits_(scoped_splits()) {
  for (size_t i = 0; i < kAutocastDevices.size(); ++i) {
    autocast_[i] = {at::autocast::is_autocast_enabled(kAutocastDevices[i]),
                    at::autocast::get_autocast_dtype(kAutocastDevices[i])};
  }
}

ThreadSettings ThreadSettings::without_cast_cache() && {
  caches_casts_ = false;
  return std::move(*this);
}

void ThreadSettings::restore() const {
  for (size_t i = 0; i < kAutocastDevices.size(); ++i) {
    at::autocast::set_autocast_enabled(kAutocastDevices[i], autocast_[i].first);
    at::autocast::set_autocast_dtype(kAutocastDevices[i], autocast_[i].second);
  }
  at::autocast::set_autocast_cache_enabled(caches_casts_);
  scoped_splits() = dropout_splits_;
  WeightGradQueue::current() = weight_grad_queue_;
}

Replay::Replay(TensorFunction function, std::vector<at::Tensor> inputs)
    : function_(std::move(function)),
      inputs_(std::move(inputs)),
      input_versions_(sum_of_versions(inputs_)),
      rng_state_(rng_state_for(inputs_)) {
  // A view of a changed tensor makes its node when it is asked, which must not be during a run.
  for (const at::Tensor& input : inputs_) input.grad_fn();
}

std::vector<at::Tensor> Replay::call() const {
  const auto restore = c10::make_scope_exit([now = ThreadSettings()] { now.restore(); });
  settings_.restore();
  const at::AutoGradMode with_grad(true);
  return function_();
}

void Replay::check_inputs(const char* who) const {
  if (sum_of_versions(inputs_) == input_versions_) return;
  throw Error(concat("recompute: ", who,
                     " changed an input in place, so the function cannot be run again; clone the "
                     "input first"));
}

void Replay::run_first(const Use& use) {
  Subgraph graph;
  const auto outputs = externals_.record([this] { return call(); }, graph);
  graph.close();
  check_inputs("the function");
  use(outputs, graph);
}

void Replay::run_again(const Use& use) const {
  check_inputs("code after the forward pass");
  externals_.rewound([&] {
    Subgraph graph;
    const auto outputs = [&] {
      // So that these calls never pair with those of a rank that is in a forward pass.
      const CallScope caller("recompute");
      const auto restore = c10::make_scope_exit([now = rng_state_.again()] { now.restore(); });
      rng_state_.restore();
      return call();
    }();
    graph.close();
    use(outputs, graph);
  });
}

}  // namespace shardwise::detail
