#include "layers/model/path_labels.h"

#include <torch/csrc/autograd/variable.h>

#include <unordered_set>

#include "layers/gradient_sum.h"
#include "layers/labels.h"
#include "layers/model/model_tensors.h"
#include "layers/model/module_walk.h"

namespace shardwise::detail {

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
