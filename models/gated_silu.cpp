#include "gated_silu.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

namespace shardwise::models::detail {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct GatedSilu : torch::autograd::Function<GatedSilu> {
  static Tensor forward(AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    const auto halves = x.tensor_split(2, -1);
    return at::silu(halves[0]).mul_(halves[1]);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Tensor x = context->get_saved_variables()[0];
    const auto halves = x.tensor_split(2, -1);
    const Tensor& upstream = gradients[0];
    if (c10::GradMode::is_enabled()) {  // for a higher derivative
      const Tensor sigmoid = halves[0].sigmoid();
      const Tensor slope = sigmoid * (1 + halves[0] * (1 - sigmoid));
      return {at::cat({upstream * halves[1] * slope, upstream * halves[0] * sigmoid}, -1)};
    }
    const Tensor gradient = at::empty(x.sizes(), x.options());
    auto parts = gradient.tensor_split(2, -1);
    at::silu_backward_out(parts[0], upstream * halves[1], halves[0]);
    at::silu_out(parts[1], halves[0]).mul_(upstream);
    return {gradient};
  }
};

}  // namespace

Tensor gated_silu(const Tensor& x) {
  // LibTorch has no forward-mode derivatives for custom functions in C++.
  if (!x._fw_grad(0).defined()) return GatedSilu::apply(x);
  const auto halves = x.tensor_split(2, -1);
  return at::silu(halves[0]) * halves[1];
}

}  // namespace shardwise::models::detail
