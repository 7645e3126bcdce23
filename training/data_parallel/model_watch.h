#pragma once

#include <unordered_map>

#include "training/data_parallel/buckets.h"

namespace shardwise::detail {

/// Notices when a model gets parameters that it did not have at first. It does not keep the model
/// alive, and does not need it to live.
class ModelWatch {
 public:
  ModelWatch() = default;
  ModelWatch(ModuleRef model, const Parameters& parameters);

  /// Call it from inside each backward pass, before `find_change`.
  void inspect_pass();
  /// Describes such a change, or is empty. `ready` says which parameters backward has reached.
  std::string find_change(const std::vector<bool>& ready) const;

 private:
  struct Part {
    std::string path;  // empty for the whole model
    std::weak_ptr<const torch::nn::Module> module;
    int64_t owners;
    std::vector<size_t> trainable;

    bool has_lost_owner() const { return module.use_count() < owners; }
  };

  std::unordered_map<const c10::TensorImpl*, size_t> known_;
  /// The model itself. A model on the stack may move, so then these are its children.
  std::vector<Part> parts_;
  bool pass_has_unknown_leaf_ = false;
};

}  // namespace shardwise::detail
