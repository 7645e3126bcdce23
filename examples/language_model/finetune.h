#pragma once

#include "training_plan.h"

namespace lm {

struct FinetuneResult {
  std::vector<double> losses;  // of each step
  int signal = 0;              // that stopped the run early
};

/// Throws if the options do not suit the model, or the results could not be written. Call it before
/// the model is loaded, so that no work is lost.
void check_finetune(const sw::models::Config& config, const Settings& settings);

/// Trains, saves and exports. It throws if the run diverges.
FinetuneResult finetune(Model& model, const TrainingPlan& plan,
                        const sw::ProcessGroupManager& groups, const Settings& settings);

}  // namespace lm
