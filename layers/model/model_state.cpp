#include "shardwise/layers/model_state.h"

#include <ATen/Functions.h>

#include <unordered_set>

#include "layers/gradient_dtype.h"
#include "layers/model/initial_values.h"
#include "layers/model/model_copies.h"
#include "layers/model/model_tensors.h"
#include "layers/model/path_labels.h"
#include "parallel/collectives/rng_state.h"
#include "parallel/groups/call_signature.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {
namespace {

using NamedTensors = torch::OrderedDict<std::string, at::Tensor>;

/// Whether `mine` is true on any rank that holds a shard of the tensor.
bool any_part(bool mine, const detail::ModelTensor& entry, const ProcessGroupManager& groups) {
  const at::Tensor answer = at::scalar_tensor(mine, at::kBool);
  for (const Split& split : entry.placement) all_reduce_(answer, split.group, ReduceOp::Max);
  if (entry.stages) all_reduce_(answer, groups.pipeline(), ReduceOp::Max);
  return answer.item<bool>();
}

/// The ranks of one copy of the model must hold parts of the same model, or no rank can return it.
void check_one_model(const std::vector<detail::ModelTensor>& tensors,
                     const ProcessGroupManager& groups) {
  std::vector<Group> model_axes = groups.axes();
  std::erase_if(model_axes, [](const Group& axis) { return axis.name() == "data"; });
  detail::check_same_model(tensors, model_axes);
}

}  // namespace

std::vector<at::Tensor> parameters(ModuleRef model) {
  std::vector<at::Tensor> tensors = model.get().parameters();
  std::unordered_set<const c10::TensorImpl*> seen;
  std::erase_if(tensors, [&](const at::Tensor& one) {
    return !seen.insert(one.unsafeGetTensorImpl()).second;
  });
  return tensors;
}

void sync_parameters(ModuleRef model, const ProcessGroupManager& groups) {
  const detail::CallScope caller("sync_parameters");
  const auto tensors = detail::model_tensors(model);
  detail::check_same_model(tensors, groups.axes());
  detail::label_with_paths(model, groups);
  detail::tell_dropouts_their_copy(model, groups.data());
  for (const auto& entry : tensors) {
    const detail::CallScope name(entry.name());
    // After a broadcast along each axis in turn, every rank has the first replica's values.
    for (const Group& group : entry.replicas(groups).groups()) broadcast_(entry.tensor, 0, group);
  }
  detail::warn_of_equal_shards(tensors, groups);
  for (const Group& axis : groups.axes()) {
    if (axis.name() == "data") continue;  // each copy of the model keeps its own RNG state
    const detail::RngState random({groups.device()});
    random.broadcast(axis);
    random.restore();
  }
}

NamedTensors full_state(ModuleRef model, const ProcessGroupManager& groups) {
  const detail::CallScope caller("full_state");
  const auto tensors = detail::model_tensors(model);
  check_one_model(tensors, groups);
  NamedTensors state;
  for (const auto& entry : tensors) {
    const detail::CallScope name(entry.name());
    const at::Tensor whole = detail::whole_on_all_stages(entry, entry.tensor, groups);
    for (const auto& alias : entry.names) state.insert(alias, whole);
  }
  return state;
}

NamedTensors full_gradients(ModuleRef model, const ProcessGroupManager& groups) {
  const detail::CallScope caller("full_gradients");
  const auto parameters = detail::model_parameters(model);
  check_one_model(parameters, groups);
  NamedTensors gradients;
  for (const auto& entry : parameters) {
    const detail::CallScope name(entry.name());
    const at::Tensor& gradient = entry.tensor.grad();
    if (!any_part(gradient.defined(), entry, groups)) continue;
    const at::Tensor local =
        gradient.defined() ? gradient.to_dense() : detail::zero_gradient(entry.tensor);
    const at::Tensor whole = detail::whole_on_all_stages(entry, local, groups);
    for (const auto& alias : entry.names) gradients.insert(alias, whole);
  }
  return gradients;
}

}  // namespace shardwise
