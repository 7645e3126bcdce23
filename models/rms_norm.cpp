#include "rms_norm.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

#include "row_kernels.h"

namespace shardwise::models::detail {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// It keeps only its input, and passes over it half as often as the plain operators would.
struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const inference::NormOptions& options) {
    context->save_for_backward({x, weight});
    context->saved_data["epsilon"] = options.epsilon;
    context->saved_data["offset"] = options.weight_offset;
    Tensor out = at::empty(x.sizes(), x.options());
    inference::normalize(out.view({-1, x.size(-1)}), x.detach().contiguous().view({-1, x.size(-1)}),
                         weight.detach(), {}, options);
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& x = saved[0];
    const int64_t width = x.size(-1);
    const Tensor squares = at::linalg_vector_norm(x, 2, -1, /*keepdim=*/true).square() / width;
    const Tensor scales = (squares + context->saved_data["epsilon"].toDouble()).rsqrt();
    const Tensor weighted = gradients[0] * (saved[1] + context->saved_data["offset"].toDouble());
    const Tensor along_x = (weighted * x).sum(-1, /*keepdim=*/true) * scales.square() / width;
    variable_list results = {at::addcmul(weighted, x, along_x, -1) * scales, {}, {}};
    if (context->needs_input_grad(1)) results[1] = (gradients[0] * x * scales).sum_to_size({width});
    return results;
  }
};

}  // namespace

Tensor rms_norm(const Tensor& x, const Tensor& weight, const inference::NormOptions& options) {
  if (suits_row_kernels(x) && suits_row_kernels(weight) && weight.sizes().equals({x.size(-1)})) {
    return RmsNorm::apply(x, weight, options);
  }
  const Tensor wide = x.to(at::toOpMathType(x.scalar_type()));
  const Tensor unit = wide * (wide.square().mean(-1, true) + options.epsilon).rsqrt();
  // As in transformers, Llama rounds before it scales, and Gemma after.
  if (options.weight_offset == 0) return weight * unit.to(x.dtype());
  return (unit * (weight.to(wide.dtype()) + options.weight_offset)).to(x.dtype());
}

}  // namespace shardwise::models::detail
