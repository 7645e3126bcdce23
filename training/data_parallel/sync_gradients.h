#pragma once

#include "shardwise/training/gradients.h"

namespace shardwise::detail {

/// `sync_gradients` for a caller that has no optimizer, and so expects no ZeRO stage to be set up.
void average_over_data(ModuleRef model, const ProcessGroupManager& groups);

/// A layout only asks for stages, and the program has to make the `Pipeline`.
void warn_of_unused_stages(ModuleRef model, const ProcessGroupManager& groups);

}  // namespace shardwise::detail
