#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include <cmath>

#include "layers/model/model_tensors.h"
#include "parallel/groups/communicator.h"
#include "parallel/sharding/replicas.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/training/gradients.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// Whether this rank holds the first replica of its shard. Only that one counts towards the norm.
bool is_first_replica(const Placement& placement, const ProcessGroupManager& groups) {
  const int rank = groups.world().rank();
  return detail::Replicas(placement, groups).first_holder(rank) == rank;
}

at::Tensor norm_of(const at::Tensor& values, double p) {
  // High powers overflow float32 at everyday sizes.
  const bool high = p > 2 && std::isfinite(p) && !values.is_complex();
  const auto dtype = high ? at::kDouble : at::toOpMathType(values.scalar_type());
  return at::linalg_vector_norm(values, p, std::nullopt, false, dtype).to(at::kDouble);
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
  std::vector<at::Tensor> norms = {at::zeros({}, at::dtype(at::kDouble).device(groups.device()))};
  for (const auto& entry : parameters) {
    const at::Tensor& gradient = entry.tensor.grad();
    if (!gradient.defined()) continue;
    const at::Tensor values = gradient.is_sparse() ? gradient.coalesce().values() : gradient;
    if (values.numel() == 0) continue;
    const at::Tensor norm = norm_of(values, p).to(groups.device());
    // Other replicas add 0. If one of them is not finite, `norm * 0` is NaN, and so is the total.
    norms.push_back(is_first_replica(entry.placement, groups) ? norm : norm * 0);
  }

  at::Tensor whole = norm_of(at::stack(norms), p).cpu();
  for (const Group& axis : groups.axes()) {
    whole =
        norm_of(all_gather(whole.view({1}), 0, axis, Partition::even(axis.size(), axis.size())), p);
  }
  const auto norm = whole.item<double>();
  const double scale = max_norm / (norm + 1e-6);  // as torch::nn::utils::clip_grad_norm_
  if (!std::isfinite(norm) || scale >= 1) return norm;
  for (const auto& entry : parameters) {
    if (entry.tensor.grad().defined()) entry.tensor.mutable_grad().mul_(scale);
  }
  return norm;
}

}  // namespace shardwise
