#include "training/data_parallel/sync_gradients.h"

#include "layers/gradient_sum.h"
#include "layers/model/model_copies.h"
#include "parallel/groups/call_signature.h"
#include "parallel/groups/zero_setup.h"
#include "training/data_parallel/agreement.h"

namespace shardwise {

void sync_gradients(ModuleRef model, const ProcessGroupManager& groups) {
  groups.zero_setup()->warn_if_missing();
  detail::warn_of_unused_stages(model, groups);
  detail::average_over_data(model, groups);
}

void detail::warn_of_unused_stages(ModuleRef model, const ProcessGroupManager& groups) {
  const auto is_placed = [](const at::Tensor& x) { return stage_mark(x) != nullptr; };
  if (groups.pipeline().size() == 1 || std::ranges::any_of(model.get().parameters(), is_placed))
    return;
  TORCH_WARN_ONCE("the layout has ", groups.pipeline().size(), " pipeline stages, but the program ",
                  "has made no sw::Pipeline of this model, so every stage runs all of it");
}

void detail::average_over_data(ModuleRef model, const ProcessGroupManager& groups) {
  if (groups.data().size() == 1) return;
  const detail::CallScope caller("sync_gradients");
  const auto parameters = detail::replicated_over_data(model, groups);
  detail::tell_dropouts_their_copy(model, groups.data());
  std::vector<detail::GradientKind> local;
  local.reserve(parameters.size());
  for (const auto& entry : parameters) {
    detail::average_sum_over_data(entry.tensor);
    local.push_back(detail::kind_to_average(entry));
  }
  detail::reduce_gradients(parameters, detail::agree_on_step({local}, groups.data()).greatest.kinds,
                           groups.data());
}

}  // namespace shardwise
