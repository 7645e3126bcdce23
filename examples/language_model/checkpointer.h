#pragma once

#include "training_plan.h"

namespace lm {

/// What must be the same when a run is resumed.
using RunIdentity = sw::CheckpointValues;

/// `model` must still be as its folder has it. All ranks call it.
RunIdentity identify_run(const Model& model, const TrainingPlan& plan, const Settings& settings);

/// Saves a fine-tuning run to `--checkpoint`, and resumes it. Of a model with an adapter, it keeps
/// only the adapter.
class Checkpointer {
 public:
  struct Resumed {
    int64_t steps_done = 0;
    std::string history;  // for `Progress`
  };

  Checkpointer(const Model& model, RunIdentity run, sw::AdamW& optimizer,
               const sw::ProcessGroupManager& groups, const Settings& settings);

  /// Loads the checkpoint, if there is one. The run will have `steps` in all.
  Resumed resume(int64_t steps);
  /// Without `--checkpoint` it does nothing.
  void save(int64_t steps_done, const std::string& history) const;
  /// Without `--checkpoint` it takes a new folder. It says how to go on.
  void save_on_stop(int64_t steps_done, const std::string& history);

 private:
  sw::CheckpointValues load();
  void check_same_run(const sw::CheckpointValues& saved) const;

  std::shared_ptr<torch::nn::Module> trained_;
  RunIdentity run_;
  sw::AdamW& optimizer_;
  const sw::ProcessGroupManager& groups_;
  const Settings& settings_;
  std::filesystem::path folder_;
};

}  // namespace lm
