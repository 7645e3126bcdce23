#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include <cmath>

#include "layers/model/model_tensors.h"
#include "parallel/groups/communicator.h"
#include "parallel/sharding/replicas.h"
#include "shardwise/training/gradients.h"
#include "util/text.h"

namespace shardwise {
namespace {

using at::Tensor;

Tensor norm_in(at::ScalarType dtype, const Tensor& values, double p) {
  return at::linalg_vector_norm(values, p, -1, false, dtype).to(at::kDouble);
}

// ATen's norm on the CPU adds its terms one by one, which in float32 loses a thousandth of a large
// gradient's norm. So only short rows are added in float32, and all the rest in float64.
Tensor norm_of(const Tensor& x, double p) {
  constexpr int64_t kRow = 256;
  constexpr int64_t kBlock = 1 << 20;  // it limits the copies in a wider dtype
  const auto wide = x.is_complex() ? at::kComplexDouble : at::kDouble;
  const auto fast = at::toOpMathType(x.scalar_type());
  const Tensor flat =
      x.is_non_overlapping_and_dense() ? x.as_strided({x.numel()}, {1}) : x.flatten();
  // A GPU adds in a tree. High powers overflow float32 at everyday sizes.
  if (!x.is_cpu()) return norm_in(p > 2 && std::isfinite(p) ? wide : fast, flat, p);
  if (flat.numel() <= 16 * kRow) return norm_in(wide, flat, p);
  std::vector<Tensor> parts;
  for (const Tensor& block : flat.split(kBlock)) {
    const int64_t in_rows = p == 2 ? block.numel() / kRow * kRow : 0;
    if (in_rows > 0) parts.push_back(norm_in(fast, block.slice(0, 0, in_rows).view({-1, kRow}), p));
    if (in_rows < block.numel())
      parts.push_back(norm_in(wide, block.slice(0, in_rows), p).view({1}));
  }
  return norm_in(at::kDouble, at::cat(parts), p);
}

/// What a rank tells the others. After these comes, for each axis, the sum of the norms of the
/// gradients that are replicated along it.
enum Column { kNorm, kModel, kFirstAxis };

Tensor local_report(const std::vector<detail::ModelTensor>& parameters,
                    const ProcessGroupManager& groups, double p) {
  const Tensor zero = at::zeros({}, at::dtype(at::kDouble).device(groups.device()));
  std::vector<Tensor> each;
  for (const auto& entry : parameters) {
    const Tensor& gradient = entry.tensor.grad();
    const Tensor values =
        gradient.defined() && gradient.is_sparse() ? gradient.coalesce().values() : gradient;
    const bool has_values = values.defined() && values.numel() > 0;
    each.push_back(has_values ? norm_of(values, p).to(groups.device()) : zero);
  }
  each.push_back(zero);
  const Tensor norms = at::stack(each).cpu();

  const int rank = groups.world().rank();
  std::vector<double> report(kFirstAxis + groups.axes().size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    double& norm = norms.data_ptr<double>()[i];
    const detail::Replicas replicas = parameters[i].replicas(groups);
    for (size_t axis = 0; axis < groups.axes().size(); ++axis) {
      if (replicas.spans(groups.axes()[axis])) report[kFirstAxis + axis] += norm;
    }
    // Only the first replica counts. If another is not finite, this gives NaN, and so does the
    // total.
    if (replicas.first_holder(rank) != rank) norm *= 0;
  }
  report[kNorm] = norm_in(at::kDouble, norms, p).item<double>();
  report[kModel] = static_cast<double>(detail::model_fingerprint(parameters) >> 12);
  return at::tensor(report);
}

/// Counting one replica gives the model's norm only if the others are the same. Stages of a model
/// that were split by hand may look like replicas, but their gradients differ.
void check_replicas_agree(const Tensor& reports, const ProcessGroupManager& groups) {
  constexpr double kTolerance = 0.01;
  const auto table = reports.accessor<double, 2>();
  for (int64_t index = 0; index < std::ssize(groups.axes()); ++index) {
    const Group& axis = groups.axes()[index];
    const int stride = axis.ranks()[1] - axis.ranks()[0];
    for (int rank = 0; rank < groups.world().size(); ++rank) {
      const int first = rank - detail::index_along(axis, rank) * stride;
      const double ours = table[rank][kFirstAxis + index];
      const double theirs = table[first][kFirstAxis + index];
      if (!(std::abs(ours - theirs) > kTolerance * std::max(ours, theirs))) continue;
      throw MismatchError(detail::concat(
          "clip_grad_norm: ranks ", first, " and ", rank, " have different gradients for ",
          "parameters that are not split over '", axis.name(), "', so the model has no one norm. ",
          axis.name() == "data" ? "Call sync_gradients before clipping."
                                : "If copy_to or SharedWeights is missing, verify says where.",
          " If the ranks hold different parts of the model, declare the placements with "
          "sw::Sharded."));
    }
  }
}

}  // namespace

double clip_grad_norm(ModuleRef model, const ProcessGroupManager& groups, double max_norm,
                      double p) {
  const detail::CallScope caller(detail::concat("clip_grad_norm(", max_norm, ", p ", p, ")"));
  if (!(max_norm >= 0 && p > 0)) {
    throw Error(detail::CallScope::current() + ": give a max_norm of 0 or more, and a p above 0");
  }
  const c10::NoGradGuard no_grad;
  const auto parameters = detail::model_parameters(model);
  const Tensor reports = detail::gather_from_all_ranks(local_report(parameters, groups, p), groups);
  if (reports.select(1, kModel).ne(reports[0][kModel]).any().item<bool>()) {
    detail::check_same_model(parameters, groups.axes());  // which names the first difference
  }
  check_replicas_agree(reports, groups);
  const auto norm = norm_in(at::kDouble, reports.select(1, kNorm), p).item<double>();
  const double scale = max_norm / (norm + 1e-6);  // as torch::nn::utils::clip_grad_norm_
  if (!std::isfinite(norm) || scale >= 1) return norm;
  for (const auto& entry : parameters) {
    if (entry.tensor.grad().defined()) entry.tensor.mutable_grad().mul_(scale);
  }
  return norm;
}

}  // namespace shardwise
