#include "divergence.h"

#include <cmath>
#include <limits>

namespace lm {
namespace {

// A run that recovers from a spike stays well below these multiples of its starting values.
constexpr double kLossGrowth = 10;
constexpr double kWeightGrowth = 1000;

void check(int64_t step, const char* what, double value, double limit) {
  if (value <= limit) return;  // false for NaN
  throw std::runtime_error(c10::str("training diverged at step ", step, ": ", what, " is ", value,
                                    ". These weights were neither saved nor exported; give a lower "
                                    "--learning-rate"));
}

}  // namespace

DivergenceCheck::DivergenceCheck(Model& model, const Batch& batch,
                                 const sw::ProcessGroupManager& groups)
    : model_(model), world_(groups.world()) {
  const double loss = evaluate(batch);
  const double weight = largest_weight();
  if (!std::isfinite(loss) || !std::isfinite(weight)) {
    throw std::runtime_error("the model's weights or loss are not finite, even before training");
  }
  // The first batch may be an easy one, so count at least the loss of a uniform guess.
  loss_limit_ = kLossGrowth * std::max(loss, std::log(model->config.vocabulary));
  weight_limit_ = kWeightGrowth * std::max(weight, 1.0);
}

void DivergenceCheck::check_step(int64_t step, double loss, double gradient_norm) const {
  check(step, "the loss", loss, loss_limit_);
  check(step, "the gradient norm", gradient_norm, std::numeric_limits<double>::max());
}

void DivergenceCheck::check_weights(int64_t step, const Batch& batch) const {
  check(step, "the largest weight", largest_weight(), weight_limit_);
  check(step, "the loss after the update", evaluate(batch), loss_limit_);
}

/// Without dropout, so that it leaves the RNG state alone.
double DivergenceCheck::evaluate(const Batch& batch) const {
  const torch::NoGradGuard no_grad;
  const bool was_training = model_->is_training();
  model_->eval();
  const auto loss = model_->loss(batch.ids, batch.targets).item<double>();
  model_->train(was_training);
  return loss;
}

double DivergenceCheck::largest_weight() const {
  std::vector<Tensor> largest;
  for (const Tensor& parameter : sw::parameters(model_)) {
    if (parameter.numel() == 0 || !parameter.is_floating_point()) continue;
    const auto [least, most] = parameter.detach().aminmax();  // which takes no copy
    largest.push_back(at::maximum(-least, most).to(at::kDouble));
  }
  return sw::all_reduce(torch::stack(largest).max(), world_, sw::ReduceOp::Max).item<double>();
}

}  // namespace lm
