#pragma once

#include <memory>
#include <vector>

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// ZeRO's stages 2 and 3: splits the weight of every Linear and Embedding of ours over `data`, in
/// place. Below `zero: 2` it does nothing. All ranks call it, after `parallelize` and before they
/// make the optimizer or a `DistributedDataParallel`. The first data rank's values are kept. A
/// weight stays whole if it is tied to another kind of module, or is in `SharedWeights` over
/// `data`.
///
/// From then on `weight` is this rank's rows. A forward pass gathers it, and a backward pass gives
/// it the mean of the data ranks' gradients. So all data ranks must run the same layers in the same
/// order, on an empty batch if need be.
///
///     sw::fully_shard(model, groups);
///     sw::AdamW optimizer(sw::parameters(model), options);
///     optimizer.shard_state(model, groups);
void fully_shard(ModuleRef model, const ProcessGroupManager& groups);

/// While it lives, the weights that `fully_shard` has split are whole over `data` and frozen, so
/// each copy of the model can run on its own, as in generation. A rank's changes to its own rows
/// are kept. All ranks make it together. For any other model it does nothing.
class GatheredWeights {
 public:
  /// Gathers the weights that no other such object holds already.
  explicit GatheredWeights(ModuleRef model);

 private:
  std::vector<std::shared_ptr<void>> held_;
};

}  // namespace shardwise
