#pragma once

#include "layers/model/model_tensors.h"

namespace shardwise::detail {

/// Warns if neighbouring ranks hold the same random values in their shards of a parameter, as they
/// do after `torch::nn::init` calls under one seed. All ranks call it.
void warn_of_equal_shards(const std::vector<ModelTensor>& tensors,
                          const ProcessGroupManager& groups);

}  // namespace shardwise::detail
