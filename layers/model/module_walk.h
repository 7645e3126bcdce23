#pragma once

#include <torch/nn/module.h>

#include <string>

namespace shardwise::detail {

/// Calls `visit(path, module)` for every module below `parent`, each before its children. One that
/// is registered twice comes twice. `named_modules()` would throw on a model that lives on the
/// stack.
template <typename Visit>
void for_each_descendant(const torch::nn::Module& parent, const Visit& visit,
                         const std::string& prefix = "") {
  for (const auto& child : parent.named_children()) {
    const std::string path = prefix + child.key();
    visit(path, **child);
    for_each_descendant(**child, visit, path + ".");
  }
}

}  // namespace shardwise::detail
