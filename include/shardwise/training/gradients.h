#pragma once

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// Replaces each gradient by its mean over `data`. A second call changes nothing beyond rounding.
///
/// It works on any model. A rank that did not use a parameter contributes zeros, and a
/// parameter that no rank used gets no gradient. Frozen parameters are skipped, and sparse
/// gradients stay sparse.
void sync_gradients(ModuleRef model, const ProcessGroupManager& groups);

/// Gives the model's 16-bit parameters float32 gradients from now on, so that the sums over
/// micro-batches and ranks lose nothing. They take twice the memory. Call it after `to(dtype)`, and
/// again for a clone.
void use_float32_gradients(ModuleRef model);

/// Scales the gradients down so that the whole model's `p`-norm is at most `max_norm`. Returns the
/// norm before scaling, which is the same on every rank. The norm covers all shards, and counts
/// replicas and tied tensors once. `p` is above 0, or infinity. Call it after `sync_gradients`.
///
/// If any rank's gradients are not finite, neither is the norm, and nothing is scaled. It throws
/// `MismatchError` if the ranks hold different models.
double clip_grad_norm(ModuleRef model, const ProcessGroupManager& groups, double max_norm,
                      double p = 2);

}  // namespace shardwise
