#include "training/verify/diagnosis.h"

#include <iomanip>
#include <map>

#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

/// Real float64 values on the CPU.
Tensor widened(const Tensor& x) {
  const Tensor dense = x.detach().to_dense().cpu();
  return dense.is_complex() ? at::view_as_real(dense.to(at::kComplexDouble).resolve_conj())
                            : dense.to(at::kDouble);
}

/// Each axis that splits a stage, and all of them together if that is a group.
std::vector<Group> model_groups(const ProcessGroupManager& groups) {
  std::vector<Group> found = groups.axes();
  std::erase_if(
      found, [&](const Group& axis) { return axis.name() == "data" || is_pipeline(axis, groups); });
  if (found.size() > 1 && groups.pipeline().size() == 1) found.push_back(groups.model());
  return found;
}

/// "blocks.*.bias" for "blocks.12.bias".
std::string without_indices(const std::string& name) {
  std::vector<std::string> elements;
  std::istringstream path(name);
  for (std::string element; std::getline(path, element, '.');) {
    elements.push_back(parse_number<int64_t>(element) ? "*" : element);
  }
  return join(elements, ".");
}

}  // namespace

std::string rounded(double value) { return concat(std::setprecision(4), value); }

GradientDiagnosis::GradientDiagnosis(const ProcessGroupManager& groups, double tolerance,
                                     double largest, bool loss_is_right)
    : groups_(groups),
      tolerance_(tolerance),
      noise_(std::pow(tolerance, 1.5) * largest),
      loss_is_right_(loss_is_right) {}

double GradientDiagnosis::total(const Tensor& values, const Replicas& replicas) const {
  return all_reduce(values.sum(), groups_.world()).item<double>() / replicas.count();
}

std::string GradientDiagnosis::explain_scale(double scale) const {
  const auto is = [&](double factor) { return std::abs(scale / factor - 1) < 0.01 + tolerance_; };
  std::vector<std::string> summed_twice;
  std::vector<std::string> not_summed;
  for (const Group& group : model_groups(groups_)) {
    for (int64_t factor = group.size(); factor < 1 << 20; factor *= group.size()) {
      if (is(static_cast<double>(factor))) summed_twice.push_back(group.name());
    }
    if (is(1.0 / group.size())) not_summed.push_back(group.name());
  }
  const std::string size =
      scale > 1 ? rounded(scale) + " times too large" : rounded(1 / scale) + " times too small";
  if (!summed_twice.empty()) {
    return concat(
        size, ": summed twice over ", join(summed_twice, " or "),
        ". If all ranks do the same with the result, use reduce_from and gather_from, "
        "not their _with_grad forms, and no SharedWeights, share_weights or second copy_to");
  }
  std::vector<std::string> causes;
  if (!not_summed.empty()) {
    causes.push_back("a sum over " + join(not_summed, " or ") + " is missing, or is a mean");
  }
  if (is(1.0 / groups_.data().size())) {
    causes.emplace_back(
        "the mean over data sees only each rank's own share; join with all_gather_with_grad, "
        "not gather_from, and take the loss with sw::mean over groups.data()");
  }
  return causes.empty() ? size : size + ": " + join(causes, ". Or ");
}

std::string GradientDiagnosis::problem(const ModelTensor& parameter, const Tensor& whole) const {
  const Replicas replicas = parameter.replicas(groups_);
  const Tensor& gradient = parameter.tensor.grad();
  const Tensor found = widened(gradient.defined() ? gradient : at::zeros_like(parameter.tensor));
  const Tensor expected = whole.defined() && parameter.is_here()
                              ? widened(local_part(whole.to_dense(), parameter.placement))
                              : at::zeros_like(found);
  const auto norm = [&](const Tensor& x) { return std::sqrt(total(x.square(), replicas)); };

  const double size = norm(expected);
  const double allowed = std::max(tolerance_ * size, noise_);
  const double distance = norm(found - expected);
  if (!std::isfinite(size)) return "is not finite in one process either, so it cannot be compared";
  if (!std::isfinite(distance)) return "is not finite; look for a mean over an empty part";
  if (distance <= tolerance_ * size) return {};
  if (distance <= allowed) return kTooSmall;
  if (norm(found) == 0) return "gets no gradient: plain collectives detach, so use the primitives";

  std::vector<std::string> uneven;
  Tensor summed = found;
  for (const Group& axis : replicas.axes()) {
    if (norm(found - all_reduce(found, axis, ReduceOp::Mean)) <= allowed) continue;
    uneven.push_back(axis.name());
    summed = all_reduce(summed, axis);
  }
  if (!uneven.empty()) {
    return concat("differs between ranks: needs copy_to or SharedWeights over ",
                  join(uneven, " and "),
                  norm(summed - expected) <= allowed ? " (the ranks' sum is right)"
                                                     : ", here or on a tensor made from it",
                  ". share_weights does that for a whole model");
  }
  if (!whole.defined() || size == 0) return "has a gradient, but none in one process";
  const double scale = total(found * expected, replicas) / (size * size);
  if (scale > 0 && norm(found - scale * expected) <= allowed * scale) return explain_scale(scale);
  return concat("is off by ", rounded(100 * distance / size), "%",
                loss_is_right_
                    ? ": a later step has the wrong backward. If each rank does something "
                      "different with a tensor, use copy_to and all_gather_with_grad; if all do "
                      "the same, use reduce_from and gather_from"
                    : ", as the loss is wrong");
}

std::string find_repeated_bias(const std::vector<ModelTensor>& parameters,
                               const std::vector<ModelTensor>& twin,
                               const std::function<bool()>& twin_has_the_loss,
                               const ProcessGroupManager& groups) {
  constexpr int kMaxTrials = 64;
  // One mistake in a block's code is in every block, so those are tried together first.
  std::map<std::pair<bool, std::string>, std::vector<Tensor>> suspects;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Tensor values = twin[i].tensor.detach();
    if (!parameters[i].placement.empty() || values.squeeze().dim() > 1) continue;
    const std::string& name = parameters[i].name();
    suspects[{true, name}].push_back(values);
    if (without_indices(name) != name) suspects[{false, without_indices(name)}].push_back(values);
  }
  int trials = 0;
  for (const auto& [key, tensors] : suspects) {
    if (!key.first && tensors.size() == 1) continue;
    for (const Group& group : model_groups(groups)) {
      if (++trials > kMaxTrials) return {};
      std::vector<Tensor> before;
      for (const Tensor& tensor : tensors) {
        before.push_back(tensor.clone());
        tensor.mul_(group.size());
      }
      const bool explains = twin_has_the_loss();
      for (size_t i = 0; i < tensors.size(); ++i) tensors[i].copy_(before[i]);
      if (explains) {
        return concat("`", key.second, "` counts ", group.size(), " times, once for each rank of ",
                      group.name(), "; add it after the sum");
      }
    }
  }
  return {};
}

}  // namespace shardwise::detail
