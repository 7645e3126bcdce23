#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardwise/parallel/process_group_manager.h"

namespace shardwise::detail {

/// Finds ranks of one copy of the model that were given different batches.
class BatchCheck {
 public:
  /// Calls `forward`, and remembers the inputs that should be the same on several ranks.
  at::Tensor observe(const std::function<at::Tensor()>& forward);
  /// Says along which model axis they differ, or is empty. All ranks call it, and get one text.
  std::string find_difference(const ProcessGroupManager& groups) const;

 private:
  struct Input {
    Group group;
    std::string caller;
    int64_t hash;
  };
  std::vector<Input> inputs_;
};

/// How to give the ranks of one copy the same batch.
constexpr const char* kSameBatchAdvice =
    "split the batch, and make the sampler, over groups.data() only, and give the ranks of one "
    "copy of the model the same seed";

}  // namespace shardwise::detail
