#pragma once

#include "shardwise/config/layout.h"
#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// Splits the model's `sw::Linear` and `sw::Embedding` layers in place, as `plan` says. Values and
/// ties are kept. Call it before any forward pass or optimizer. It does not communicate.
///
/// The whole plan is checked first. If anything is wrong, a `ConfigError` lists it all and the
/// model is left as it was.
///
///     sw::parallelize(model, layout.plan, groups);
void parallelize(ModuleRef model, const Plan& plan, const ProcessGroupManager& groups);

}  // namespace shardwise
