#pragma once

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// Replaces each gradient by its mean over `data`. A second call changes nothing beyond rounding.
///
/// It takes any model. A rank that did not use a parameter counts as a gradient of zero; one that
/// no rank used keeps no gradient. Frozen parameters are left alone, and sparse gradients stay so.
void sync_gradients(ModuleRef model, const ProcessGroupManager& groups);

/// Scales the gradients down so that the whole model's `p`-norm is at most `max_norm`, and returns
/// the norm that they had, the same on every rank. Shards add up, and replicas and tied tensors
/// count once. `p` is above 0, or infinity. Call it after `sync_gradients`.
///
/// If any rank's gradients are not finite, neither is the norm, and nothing is scaled.
double clip_grad_norm(ModuleRef model, const ProcessGroupManager& groups, double max_norm,
                      double p = 2);

}  // namespace shardwise
