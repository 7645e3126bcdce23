#include "layers/labels.h"

#include <torch/csrc/autograd/variable.h>

#include "layers/gradient_sum.h"
#include "layers/model/module_walk.h"
#include "parallel/groups/communicator.h"

namespace shardwise::detail {
namespace {

/// `name` the first time on `group`, and then "NAME #2".
std::string distinct_name(const std::string& name, const Group& group) {
  const int64_t number = group.size() > 1 ? group.communicator().next_number(name) : 1;
  return number == 1 ? name : concat(name, " #", number);
}

}  // namespace

Label::Label(std::string kind, const Group& group)
    : kind_(std::move(kind)),
      group_(group),
      text_(group.size() == 1 ? kind_
                              : concat(kind_, " #", group.communicator().next_number(kind_))) {}

void Label::set_path(const std::string& path) {
  if (named_ == this && path == path_) return;
  text_ = distinct_name(concat(kind_, " `", path, "`"), group_);
  path_ = path;
  named_ = this;
}

void label_with_paths(ModuleRef model, const ProcessGroupManager& groups) {
  std::unordered_set<const torch::nn::Module*> seen;
  for_each_descendant(model.get(), [&](const std::string& path, torch::nn::Module& module) {
    auto* layer = dynamic_cast<Labelled*>(&module);
    if (layer != nullptr && seen.insert(&module).second) layer->label().set_path(path);
  });
  for (const ModelTensor& entry : model_parameters(model)) {
    label_sums(entry.tensor, entry.name());
    const std::string name = "`" + entry.name() + "`";
    if (groups.world().size() == 1 || entry.tensor.is_inference()) continue;
    if (entry.tensor.name().starts_with(name)) continue;
    torch::autograd::impl::set_name(entry.tensor, distinct_name(name, groups.world()));
  }
}

}  // namespace shardwise::detail
