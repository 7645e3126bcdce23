#include "training/end_of_backward.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>

namespace shardwise::detail {
namespace {

using Callbacks = std::vector<std::function<void()>>;

/// Where callbacks wait while this thread is in `nested_backward`.
thread_local Callbacks* deferred_callbacks = nullptr;

}  // namespace

void at_end_of_backward(std::function<void()> callback) {
  if (deferred_callbacks != nullptr) return deferred_callbacks->push_back(std::move(callback));
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

void nested_backward(const std::vector<at::Tensor>& outputs,
                     const std::vector<at::Tensor>& gradients) {
  Callbacks callbacks;
  {
    const auto restore = c10::make_scope_exit(
        [outer = std::exchange(deferred_callbacks, &callbacks)] { deferred_callbacks = outer; });
    torch::autograd::backward(outputs, gradients);
  }
  for (auto& callback : callbacks) at_end_of_backward(std::move(callback));
}

}  // namespace shardwise::detail
