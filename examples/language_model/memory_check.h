#pragma once

#include "training_plan.h"

namespace lm {

/// Prints the memory that each rank will need, before the model is loaded. If there is not that
/// much, it names the options that would fit, and throws unless the estimate's error could explain
/// the gap. All ranks call it.
void check_memory(const sw::models::Config& config, const TrainingPlan& plan,
                  const Settings& settings, const sw::ProcessGroupManager& groups);

/// Prints the most that any rank has used. All ranks call it.
void print_peak_memory(const sw::ProcessGroupManager& groups);

}  // namespace lm
