#include "rotary.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numbers>

#include "row_kernels.h"

namespace shardwise::models::detail {
namespace {

/// For each frequency: 1 if it is left as it is, 0 if it is divided by the whole factor.
at::Tensor kept_share(const Rope& rope, const at::Tensor& frequencies) {
  const double whole_turn = static_cast<double>(rope.original_context) / (2 * std::numbers::pi);
  if (rope.type == RopeType::Llama3) {
    return ((frequencies * whole_turn - rope.low_turns) / (rope.high_turns - rope.low_turns))
        .clamp(0, 1);
  }
  // Yarn's ramp is linear in the feature's index.
  const auto width = static_cast<double>(rope.width);
  const auto index_of = [&](double turns) {
    return width * std::log(whole_turn / turns) / (2 * std::log(rope.theta));
  };
  const double fast = index_of(rope.high_turns), slow = index_of(rope.low_turns);
  const double first = std::max(rope.truncates ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.truncates ? std::ceil(slow) : slow, width - 1);
  const at::Tensor index = at::arange(frequencies.numel(), frequencies.options());
  return 1 - ((index - first) / (last == first ? 0.001 : last - first)).clamp(0, 1);
}

/// One pass over the heads. Backward turns the gradient back by the same angles.
struct Rotate : torch::autograd::Function<Rotate> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const Rotation& rotation) {
    context->save_for_backward({rotation.cos, rotation.sin});
    at::Tensor out = at::empty_permuted(x.sizes(), {0, 2, 1, 3}, x.options()).copy_(x);
    for (int64_t row = 0; row < x.size(0); ++row) {
      inference::rotate(out[row].transpose(0, 1).view({x.size(2), -1}), rotation.cos, rotation.sin,
                        x.size(3));
    }
    return out;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto angles = context->get_saved_variables();
    return {rotate(gradients[0], {angles[0], -angles[1]}), at::Tensor()};
  }
};

}  // namespace

at::Tensor frequencies_of(const Rope& rope, bool takes_long_factors, c10::Device device) {
  const auto floats = at::dtype(at::kFloat).device(device);
  const at::Tensor periods = at::pow(rope.theta, at::arange(0, rope.width, 2, floats) / rope.width);
  if (rope.type == RopeType::LongRope) {
    const auto& factors = takes_long_factors ? rope.long_factors : rope.short_factors;
    return (at::tensor(factors).to(floats) * periods).reciprocal();
  }
  const at::Tensor frequencies = periods.reciprocal();
  if (rope.type == RopeType::Default || rope.type == RopeType::Linear)
    return frequencies / rope.factor;
  const at::Tensor kept = kept_share(rope, frequencies);
  return frequencies * (kept + (1 - kept) / rope.factor);
}

Rotation rotation_at(const at::Tensor& positions, const at::Tensor& frequencies, const Rope& rope) {
  const at::Tensor angles = positions.to(at::kFloat).unsqueeze(1) * frequencies;
  if (rope.amplitude == 1) return {angles.cos(), angles.sin()};
  return {angles.cos() * rope.amplitude, angles.sin() * rope.amplitude};
}

at::Tensor rotate(const at::Tensor& x, const Rotation& rotation) {
  if (!rotation.cos.defined()) return x;
  if (suits_row_kernels(x) && suits_row_kernels(rotation.cos)) return Rotate::apply(x, rotation);
  const int64_t half = rotation.cos.size(1);
  const auto parts = x.split_with_sizes({half, half, x.size(-1) - 2 * half}, -1);
  const at::Tensor cos = rotation.cos.to(x.dtype()), sin = rotation.sin.to(x.dtype());
  return at::cat({parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin, parts[2]}, -1);
}

}  // namespace shardwise::models::detail
