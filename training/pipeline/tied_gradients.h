#pragma once

#include "layers/model/model_tensors.h"

// A parameter that several stages hold gets a part of its gradient on each.
namespace shardwise::detail {

/// Call it before a step. The stages have the same gradients from earlier steps, and only the first
/// keeps them, so that the sum counts them once.
void drop_repeated_gradients(const std::vector<ModelTensor>& tensors);
/// Call it after the step, on all stages.
void sum_tied_gradients(const std::vector<ModelTensor>& tensors, const Group& pipeline);

}  // namespace shardwise::detail
