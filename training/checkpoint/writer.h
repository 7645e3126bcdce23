#pragma once

#include <filesystem>

#include "layers/model/model_tensors.h"
#include "safetensors/manifest.h"
#include "training/checkpoint/name_rules.h"

namespace shardwise::detail {

/// All that one save writes.
struct SaveContents {
  std::vector<ModelTensor> weights = {};
  NameRules names = {};  // for the weights
  bool is_export = false;
  /// The optimizer's tensors, in the same order on every rank.
  std::vector<ModelTensor> state = {};
  /// Whole tensors that only the first rank writes.
  std::map<std::string, at::Tensor> extras = {};
  /// The manifest's entries for the optimizer and the values. `write_checkpoint` fills in the rest.
  Manifest manifest = {};
};

/// Writes and commits a checkpoint. All ranks call it.
void write_checkpoint(const std::filesystem::path& folder, const SaveContents& contents,
                      const ProcessGroupManager& groups);

}  // namespace shardwise::detail
