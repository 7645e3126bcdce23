#include "shardwise/parallel/losses.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include "parallel/collectives/arguments.h"
#include "parallel/groups/communicator.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise {
namespace {

using at::Tensor;

struct ScaleGradient : torch::autograd::Function<ScaleGradient> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        int64_t factor) {
    context->saved_data["factor"] = factor;
    return x;
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    return {gradients[0] * context->saved_data["factor"].toInt(), Tensor()};
  }
};

at::ScalarType mean_dtype(const Tensor& sum) {
  return at::isIntegralType(sum.scalar_type(), true) ? at::kDouble : sum.scalar_type();
}

/// A rank's sum in float64, so that sums and counts neither overflow nor round. Each copy of the
/// model gets only its own samples' part of the gradient. These parts should be summed, but
/// `sync_gradients` averages them, so the gradient is scaled by the number of copies.
Tensor contribution(const Tensor& local_sum, const Group& group) {
  if (!local_sum.defined() || local_sum.is_complex()) {
    group.communicator().fail_call(
        "mean", "the sum is undefined or complex; a rank with no samples gives 0");
  }
  const Tensor wide = local_sum.to(at::kDouble);
  const int copies = group.communicator().copies();
  return copies > 1 ? ScaleGradient::apply(wide, int64_t{copies}) : wide;
}

Tensor unit_rows(const Tensor& x, double eps) {
  const Tensor rows = at::atleast_2d(x).to(at::toOpMathType(x.scalar_type()));
  return (rows / at::linalg_vector_norm(rows, 2, {-1}, true).clamp_min(eps)).to(x.scalar_type());
}

}  // namespace

Tensor mean(const Tensor& local_sum, int64_t local_count, const Group& group) {
  if (local_count < 0) group.communicator().fail_call("mean", "the count is negative");
  const c10::Device device = local_sum.defined() ? local_sum.device() : at::kCPU;
  return mean(local_sum, at::full({}, local_count, at::dtype(at::kDouble).device(device)), group);
}

Tensor mean(const Tensor& local_sum, const Tensor& local_count, const Group& group) {
  const detail::CallScope caller("mean");
  if (!local_count.defined() || local_count.numel() != 1) {
    group.communicator().fail_call("mean", "the count must be one number; sum it first");
  }
  const Tensor sum = contribution(local_sum, group);
  const Tensor count = local_count.detach().to(sum.device(), at::kDouble).reshape({1});
  const Tensor totals = reduce_from(at::cat({sum.reshape({-1}), count}), group);
  return (totals.slice(0, 0, -1) / totals[-1].detach()).view(sum.sizes()).to(mean_dtype(local_sum));
}

Tensor mean(const Tensor& local_sum, StepCount step, const Group& group) {
  const detail::CallScope caller(detail::concat("mean over ", step.count));
  if (step.count < 1) group.communicator().fail_call("mean", "the step's count must be 1 or more");
  return (reduce_from(contribution(local_sum, group), group) / step.count)
      .to(mean_dtype(local_sum));
}

Tensor cosine_similarity_matrix(const Tensor& a, const Tensor& b, double eps) {
  if (!a.defined() || !b.defined() || !a.is_floating_point() || !b.is_floating_point()) {
    throw Error("cosine_similarity_matrix: give two floating-point tensors");
  }
  if (a.dim() == 0 || b.dim() == 0 || a.size(-1) != b.size(-1)) {
    throw Error(detail::concat("cosine_similarity_matrix: got the shapes ", a.sizes(), " and ",
                               b.sizes(), "; give rows of the same length"));
  }
  return unit_rows(a, eps).matmul(unit_rows(b, eps).mT());
}

}  // namespace shardwise
