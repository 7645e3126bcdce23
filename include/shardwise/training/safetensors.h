#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// Where a file's tensor belongs in a model.
struct TensorName {
  /// The parameter or buffer.
  std::string name;
  /// The file holds the matrix transposed, as GPT-2's files do.
  bool transpose = false;
  /// The file's tensor is only a part of a fused one, and starts at this row of the whole.
  std::optional<int64_t> first_row = {};
};

/// Gives the place of the file's tensor of that name, or nothing to skip it.
using TensorNames = std::function<std::optional<TensorName>(const std::string&)>;

/// Fills every parameter and buffer in place, converting between floating dtypes. Each rank reads
/// only its own slices. `path` is a file, an index of several, or a folder that holds
/// model.safetensors or its index. Without `names`, the file has the model's own names. A tied
/// tensor may stand under any of its names. All ranks call it.
///
/// It checks everything first. Missing, extra and misshapen tensors are listed in one
/// `CheckpointError`, which all ranks get, and the model is left as it was.
void load_safetensors(const std::filesystem::path& path, ModuleRef model,
                      const ProcessGroupManager& groups, const TensorNames& names = {});

}  // namespace shardwise
