#pragma once

#include "settings.h"

namespace lm {

/// All that the memory of a fine-tuning run depends on.
struct RunShape {
  sw::models::Config config;
  sw::models::ModelOptions options;
  int64_t tensor_ranks;
  int64_t data_ranks;
  int64_t zero;
  /// The adapters' values. If there are any, all else is frozen.
  int64_t adapter_values;
  int64_t rows;    // of a micro-batch, on all ranks together
  int64_t length;  // of the longest row
  bool accumulates;
  bool has_later_steps;  // or else the optimizer's state never exists beside the activations
  int64_t batch;         // the rows of a step
  std::vector<int64_t> blocks_by_stage;
  bool is_pipeline;  // whether it goes through `forward_backward`
  bool is_zero_bubble;
  int64_t context_ranks;
  int64_t expert_ranks;
};

/// The bytes of a rank's tensors at their peak.
struct MemoryEstimate {
  double weights, gradients, optimizer, activations;
  double total() const { return weights + gradients + optimizer + activations; }
};

/// For the stage that needs the most.
MemoryEstimate estimate_memory(const RunShape& run);

/// How many values the adapters of `plan` have.
int64_t count_adapter_values(const sw::models::Config& config,
                             const std::vector<sw::LoraEntry>& plan);

}  // namespace lm
