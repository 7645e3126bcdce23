#pragma once

#include <filesystem>

#include "layers/model/model_tensors.h"
#include "safetensors/manifest.h"
#include "shardwise/training/safetensors.h"

namespace shardwise::detail {

/// All that one save writes.
struct SaveContents {
  std::vector<ModelTensor> weights = {};
  TensorNames names = {};  // for the weights
  bool is_export = false;
  /// The optimizer's tensors, which every rank lists alike.
  std::vector<ModelTensor> state = {};
  /// Whole tensors that only the first rank writes.
  std::map<std::string, at::Tensor> extras = {};
  /// The index's part on the optimizer and the values. The rest is filled in.
  Manifest manifest = {};
};

/// Writes and commits a checkpoint. All ranks call it.
void write_checkpoint(const std::filesystem::path& folder, const SaveContents& contents,
                      const ProcessGroupManager& groups);

}  // namespace shardwise::detail
