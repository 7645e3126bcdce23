#include "layers/labels.h"

#include <torch/csrc/autograd/variable.h>

#include "layers/gradient_sum.h"
#include "parallel/channel.h"

namespace shardwise::detail {
namespace {

/// `name` the first time on `group`, and then "NAME #2".
std::string distinct_name(const std::string& name, const Group& group) {
  const int64_t number = group.size() > 1 ? group.channel().next_number(name) : 1;
  return number == 1 ? name : concat(name, " #", number);
}

void label_children(const torch::nn::Module& parent, const std::string& prefix,
                    std::unordered_set<const torch::nn::Module*>& seen) {
  for (const auto& child : parent.named_children()) {
    if (!seen.insert(child->get()).second) continue;
    if (auto* layer = dynamic_cast<Labelled*>(child->get())) {
      layer->label().set_path(prefix + child.key());
    }
    label_children(**child, prefix + child.key() + ".", seen);
  }
}

}  // namespace

Label::Label(std::string kind, const Group& group)
    : kind_(std::move(kind)),
      group_(group),
      text_(group.size() == 1 ? kind_ : concat(kind_, " #", group.channel().next_number(kind_))) {}

void Label::set_path(const std::string& path) {
  if (named_ == this && path == path_) return;
  text_ = distinct_name(concat(kind_, " `", path, "`"), group_);
  path_ = path;
  named_ = this;
}

void label_with_paths(ModuleRef model, const ProcessGroupManager& groups) {
  std::unordered_set<const torch::nn::Module*> seen;
  label_children(model.get(), "", seen);
  for (const ModelTensor& entry : model_parameters(model)) {
    label_sums(entry.tensor, entry.name());
    const std::string name = "`" + entry.name() + "`";
    if (groups.world().size() == 1 || entry.tensor.is_inference()) continue;
    if (entry.tensor.name().starts_with(name)) continue;
    torch::autograd::impl::set_name(entry.tensor, distinct_name(name, groups.world()));
  }
}

}  // namespace shardwise::detail
