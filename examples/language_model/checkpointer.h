#pragma once

#include "settings.h"

namespace lm {

/// Saves a fine-tuning run to `--checkpoint`, and resumes it. Without that option it does nothing.
class Checkpointer {
 public:
  /// `model` must still have the weights of its folder, which identify the run along with `text`.
  Checkpointer(Model& model, const Tensor& text, sw::AdamW& optimizer,
               const sw::ProcessGroupManager& groups, const Settings& settings);

  /// Loads the checkpoint, if there is one, and returns the number of steps that it has behind it.
  int64_t resume();
  void save(int64_t steps_done) const;

 private:
  sw::CheckpointValues load();
  void check_same_run(const sw::CheckpointValues& saved) const;

  Model& model_;
  sw::AdamW& optimizer_;
  const sw::ProcessGroupManager& groups_;
  const Settings& settings_;
  sw::CheckpointValues run_;  // what must be the same when the run is resumed
};

}  // namespace lm
