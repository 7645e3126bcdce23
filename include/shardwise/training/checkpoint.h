#pragma once

#include <torch/optim/optimizer.h>

#include <filesystem>
#include <map>
#include <string>

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

/// Checkpoints hold whole tensors under the model's own names, so they load on any layout. All
/// ranks make each call, with one folder that they share. A failure on any rank is a
/// `CheckpointError` on all.
namespace shardwise {

/// The user's own values, such as the step. Each is None, a bool, an integer, a double, a string,
/// a tensor, or a list of bools, integers or doubles. The first rank's are saved.
using CheckpointValues = std::map<std::string, c10::IValue>;

/// Saves the parameters and buffers atomically: whatever happens, `folder` holds either its
/// previous checkpoint or the new one. If replicas differ, the first is saved, with a warning.
/// Parameters that have diverged to NaN or infinity never replace a checkpoint of finite ones.
void save(const std::filesystem::path& folder, ModuleRef model, const ProcessGroupManager& groups,
          const CheckpointValues& values = {});

/// Also saves the optimizer's state and options, and the RNG state. The optimizer is
/// `sw::AdamW`, or the stock SGD, Adam, AdamW, RMSprop or Adagrad.
///
///     sw::save("checkpoint", model, optimizer, groups, {{"step", step}});
void save(const std::filesystem::path& folder, ModuleRef model,
          const torch::optim::Optimizer& optimizer, const ProcessGroupManager& groups,
          const CheckpointValues& values = {});

/// Fills the parameters and buffers in place, and returns the saved values. It checks that all
/// fits before it changes anything. Damaged values are found as they are read, so after that error
/// the model must be loaded again.
CheckpointValues load(const std::filesystem::path& folder, ModuleRef model,
                      const ProcessGroupManager& groups);

/// Also restores the optimizer, its options included, and the RNG state.
///
///     int64_t step = sw::load("checkpoint", model, optimizer, groups).at("step").toInt();
CheckpointValues load(const std::filesystem::path& folder, ModuleRef model,
                      torch::optim::Optimizer& optimizer, const ProcessGroupManager& groups);

/// Whether a save to `folder` has ever finished. One rank may call it alone.
bool has_checkpoint(const std::filesystem::path& folder);

}  // namespace shardwise
