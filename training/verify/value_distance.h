#pragma once

#include "layers/model/model_tensors.h"

namespace shardwise::detail {

/// How far a parameter's or a buffer's values are from the twin's, over all shards and replicas.
struct ValueDistance {
  double distance;  // the root of the mean square of the differences
  double size;      // and of the twin's finite values
};

/// All ranks call it, and get the same result.
std::vector<ValueDistance> value_distances(const std::vector<ModelTensor>& split,
                                           const std::vector<ModelTensor>& twin,
                                           const ProcessGroupManager& groups);

}  // namespace shardwise::detail
