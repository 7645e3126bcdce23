#pragma once

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise::detail {

/// From now on, errors and traces name the model's layers and parameters by their paths, such as
/// `blocks.0.up`. All ranks must call it, although it does not communicate.
void label_with_paths(ModuleRef model, const ProcessGroupManager& groups);

}  // namespace shardwise::detail
