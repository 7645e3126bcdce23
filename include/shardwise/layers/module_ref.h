#pragma once

#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <concepts>
#include <memory>

#include "shardwise/errors.h"

namespace shardwise {

/// A model as an argument: made implicitly from a module, a holder or a `shared_ptr`. It does not
/// own the module.
class ModuleRef {
 public:
  /// From a module, which may be on the stack.
  ModuleRef(const torch::nn::Module& module) : module_(&module) {}
  /// From a holder, such as `torch::nn::Sequential`.
  template <typename Impl>
  ModuleRef(const torch::nn::ModuleHolder<Impl>& holder)
      : ModuleRef(holder.is_empty() ? nullptr : holder.ptr()) {}
  /// From a pointer, which must not be null.
  template <std::derived_from<torch::nn::Module> Impl>
  ModuleRef(const std::shared_ptr<Impl>& pointer) : module_(pointer.get()) {
    if (module_ == nullptr) throw Error("the model is an empty holder or a null pointer");
  }

  /// The module.
  const torch::nn::Module& get() const { return *module_; }

 private:
  const torch::nn::Module* module_;
};

}  // namespace shardwise
