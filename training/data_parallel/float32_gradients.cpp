#include "shardwise/layers/model_state.h"
#include "shardwise/training/gradients.h"

namespace shardwise {

void use_float32_gradients(ModuleRef model) {
  for (const at::Tensor& parameter : parameters(model)) {
    if (parameter.scalar_type() != at::kBFloat16 && parameter.scalar_type() != at::kHalf) continue;
    // LibTorch takes the setting only from a tensor that needs a gradient, but keeps it when the
    // tensor is frozen.
    const bool is_frozen = !parameter.requires_grad();
    const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {});
    parameter.set_requires_grad(true).set_grad_dtype(at::kFloat);
    parameter.set_requires_grad(!is_frozen);
    if (gradient.defined()) parameter.mutable_grad() = gradient.to(at::kFloat);
  }
}

}  // namespace shardwise
