#include <ATen/Functions.h>

#include "layers/model/model_tensors.h"
#include "parallel/groups/call_signature.h"
#include "parallel/sharding/replicas.h"
#include "shardwise/layers/model_state.h"
#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise {
namespace {

using detail::concat;

at::Tensor bits_of(const at::Tensor& x) { return x.contiguous().reshape({-1}).view(at::kByte); }

/// How far `x` is from `first`, if that is more than `tolerance` allows. With a tolerance of 0 the
/// bits must be equal.
std::optional<double> drift(const at::Tensor& x, const at::Tensor& first, double tolerance) {
  if (x.numel() == 0 || bits_of(x).equal(bits_of(first))) return std::nullopt;
  const auto wide = x.is_complex() ? at::kComplexDouble : at::kDouble;
  const at::Tensor ours = x.to(wide);
  const at::Tensor theirs = first.to(wide);
  const at::Tensor same = ours.isclose(theirs, 0, 0, /*equal_nan=*/true);
  const auto distance = (ours - theirs).abs().masked_fill_(same, 0).max().item<double>();
  return tolerance > 0 && distance <= tolerance ? std::nullopt : std::optional(distance);
}

/// Describes the first tensor whose replica on this rank differs. Empty if there is none.
std::string find_drift(const std::vector<detail::ModelTensor>& tensors,
                       const ProcessGroupManager& groups, double tolerance) {
  std::string finding;
  for (const auto& entry : tensors) {
    const detail::CallScope name(entry.name());
    const at::Tensor own = entry.tensor.detach();
    const detail::Replicas replicas = entry.replicas(groups);
    if (replicas.count() == 1 || !entry.is_here()) continue;
    const at::Tensor first = own.clone();
    for (const Group& group : replicas.groups()) broadcast_(first, 0, group);
    if (!finding.empty()) continue;
    if (const auto distance = drift(own, first, tolerance)) {
      finding = concat(entry.is_parameter ? "the parameter `" : "the buffer `", entry.name(),
                       "` on rank ", groups.world().rank(), " differs from rank ",
                       replicas.first_holder(groups.world().rank()), "'s by up to ", *distance);
    }
  }
  return finding;
}

}  // namespace

void check_replicas(ModuleRef model, const ProcessGroupManager& groups, double tolerance) {
  const detail::CallScope caller("check_replicas");
  const auto tensors = detail::model_tensors(model);
  detail::check_same_model(tensors, groups.axes());
  const std::string finding =
      detail::first_nonempty(find_drift(tensors, groups, tolerance), groups);
  if (finding.empty()) return;
  throw MismatchError(
      "check_replicas: " + finding +
      ". Call sync_parameters at the start and sync_gradients before each step. A weight whose "
      "input differs across a model axis needs copy_to or SharedWeights, and batch statistics need "
      "SyncBatchNorm. Clip with sw::clip_grad_norm, since LibTorch's sees only this rank's "
      "gradients.");
}

}  // namespace shardwise
