#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "layers/model/model_tensors.h"

namespace shardwise::detail {

/// The base of the hooks that a `DistributedDataParallel` gives its parameters.
struct DataParallelHook : torch::autograd::PostAccumulateGradHook {};

inline bool has_data_parallel(const ModelTensor& entry) {
  namespace autograd = torch::autograd::impl;
  return autograd::get_autograd_meta(entry.tensor) != nullptr &&
         dynamic_cast<DataParallelHook*>(autograd::post_acc_grad_hooks(entry.tensor).get()) !=
             nullptr;
}

/// For a call that adds or reshapes parameters, which such an object would miss.
inline void refuse_data_parallel(const std::vector<ModelTensor>& parameters,
                                 const std::string& call) {
  if (std::ranges::none_of(parameters, has_data_parallel)) return;
  throw ConfigError(call + ": the model has a DistributedDataParallel, which would miss the " +
                    "change; make that after " + call);
}

}  // namespace shardwise::detail
