#pragma once

#include "shardwise/training/pipeline.h"

namespace shardwise::detail {

/// A pipeline's layers, and which of them this rank runs.
struct Stage {
  /// Divides the layers among the stages, and places the model's tensors accordingly. Throws
  /// `ConfigError`, and changes nothing, if the layers do not fit the model or the layout.
  Stage(ModuleRef model, std::vector<PipelineLayer> all_layers, const ProcessGroupManager& groups);

  int index() const { return groups.pipeline().rank(); }
  bool is_first() const { return index() == 0; }
  bool is_last() const { return index() + 1 == groups.pipeline().size(); }

  ModuleRef model;
  ProcessGroupManager groups;
  std::vector<PipelineLayer> layers;
  std::vector<int64_t> counts;  // of each stage's layers
  int64_t first_layer;          // of this stage
  int64_t end_layer;
};

}  // namespace shardwise::detail
