#pragma once

#include <torch/nn/module.h>

#include <string>

namespace shardwise::detail {

/// Calls `visit(prefix, module)` for `root` and for every module below it, each before its
/// children. `prefix` is what the names of the module's tensors start with: "" for the root, and
/// "blocks.0." for a descendant. A module that is registered twice is visited twice.
///
/// The stock `named_modules()` throws for a model that lives on the stack.
template <typename Visit>
void for_each_module(const torch::nn::Module& root, const Visit& visit,
                     const std::string& prefix = "") {
  visit(prefix, root);
  for (const auto& child : root.named_children()) {
    for_each_module(**child, visit, prefix + child.key() + ".");
  }
}

/// Calls `visit(path, module)` for every module below `root`, with a path such as "blocks.0".
/// Unlike the root, these modules may be changed.
template <typename Visit>
void for_each_descendant(const torch::nn::Module& root, const Visit& visit) {
  for_each_module(root, [&](const std::string& prefix, const torch::nn::Module& module) {
    // A parent holds its children by pointers to non-const, so the cast is safe.
    if (!prefix.empty())
      visit(prefix.substr(0, prefix.size() - 1), const_cast<torch::nn::Module&>(module));
  });
}

}  // namespace shardwise::detail
