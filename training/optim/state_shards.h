#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "shardwise/layers/module_ref.h"
#include "shardwise/layers/placement.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise::detail {

/// ZeRO's stage 1: which rows of each parameter a data rank steps, and the calls around a step.
class StateShards {
 public:
  StateShards(ModuleRef model, const ProcessGroupManager& groups);

  /// Null for a parameter that every data rank steps whole. Throws if its shape has changed.
  const Split* split_of(const at::Tensor& parameter) const;

  /// Throws `MismatchError` on all data ranks unless they are about to step the same `parameters`.
  void check_same_parameters(const std::vector<at::Tensor>& parameters) const;
  /// Gives every data rank the rows of `parameter` that the others have stepped.
  void all_gather(const at::Tensor& parameter) const;

 private:
  struct Entry {
    std::string name;
    at::Tensor parameter;  // which keeps its key from being reused
    Split split;
  };

  Group data_;
  std::vector<Entry> entries_;  // in the model's order
  std::unordered_map<const c10::TensorImpl*, size_t> indices_;
};

/// A view of this rank's part of `x`, or all of it if `split` is null.
inline at::Tensor own_rows(const at::Tensor& x, const Split* split) {
  if (split == nullptr) return x;
  const int rank = split->group.rank();
  return x.detach().narrow(split->dim, split->partition.offset(rank), split->partition.size(rank));
}

}  // namespace shardwise::detail
