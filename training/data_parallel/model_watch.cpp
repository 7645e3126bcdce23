#include "training/data_parallel/model_watch.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "util/text.h"

namespace shardwise::detail {

ModelWatch::ModelWatch(ModuleRef model, const Parameters& parameters) {
  for (size_t i = 0; i < parameters.size(); ++i)
    known_[parameters[i].tensor.unsafeGetTensorImpl()] = i;
  if (const auto shared = model.get().weak_from_this(); !shared.expired()) {
    parts_.push_back({"", shared, 0, {}});
    return;
  }
  for (const auto& child : model.get().named_children()) {
    parts_.push_back({child.key(), child.value(), 0, {}});
    for (const at::Tensor& parameter : child.value()->parameters()) {
      if (parameter.requires_grad())
        parts_.back().trainable.push_back(known_.at(parameter.unsafeGetTensorImpl()));
    }
  }
  for (Part& part : parts_) part.owners = part.module.use_count();
}

void ModelWatch::inspect_pass() {
  const auto is_unknown_leaf = [&](const torch::autograd::Node* node) {
    const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
    return leaf != nullptr && !known_.contains(leaf->variable.unsafeGetTensorImpl());
  };
  pass_has_unknown_leaf_ =
      std::ranges::any_of(parts_, &Part::has_lost_owner) &&
      std::ranges::any_of(*torch::autograd::get_current_graph_task_nodes_in_graph(),
                          is_unknown_leaf);
}

std::string ModelWatch::find_change(const std::vector<bool>& ready) const {
  for (const Part& part : parts_) {
    // A child has been replaced if it has lost an owner, and backward reaches other tensors
    // instead.
    if (pass_has_unknown_leaf_ && part.has_lost_owner() && !part.trainable.empty() &&
        std::ranges::none_of(part.trainable, [&](size_t index) { return ready[index]; })) {
      return concat("the module `", part.path, "` was replaced");
    }
    const auto module = part.module.lock();
    if (!module) continue;
    for (const auto& item : module->named_parameters()) {
      // One that has a hook belongs to another DistributedDataParallel.
      if (known_.contains(item->unsafeGetTensorImpl()) || !item->grad().defined() ||
          torch::autograd::impl::post_acc_grad_hooks(*item)) {
        continue;
      }
      return concat("the parameter `", part.path, part.path.empty() ? "" : ".", item.key(),
                    "` was added or replaced");
    }
  }
  return {};
}

}  // namespace shardwise::detail
