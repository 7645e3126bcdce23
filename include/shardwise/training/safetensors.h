#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// A rule for where a file's tensors belong in a model. In both names, `*` stands for one element
/// of the dotted path and a final `**` for all the rest; they carry over in order.
///
///     {"h.*.mlp.c_fc.weight", "blocks.*.up.weight", /*transpose=*/true}
struct TensorName {
  /// In the file. Empty: the model's tensor is neither loaded nor saved.
  std::string stored;
  /// The parameter or buffer. Empty: the file's tensor is skipped.
  std::string name;
  /// The file holds the matrix transposed, as GPT-2's files do.
  bool transpose = false;
  /// The file's tensor is only a part of a fused one, from this row to the next part's.
  std::optional<int64_t> first_row = {};
};

/// Rules that serve loading and saving alike. The first that matches counts, and a tensor that
/// none matches keeps its name.
using TensorNames = std::vector<TensorName>;

/// Fills every parameter and buffer in place, converting between floating dtypes. Each rank reads
/// only its own slices. `path` is a file, an index of several, or a folder that holds
/// model.safetensors or its index. A tied tensor may stand under any of its names. All ranks call
/// it.
///
/// It checks everything first. Missing, extra and misshapen tensors are listed in one
/// `CheckpointError`, which all ranks get, and the model is left as it was.
void load_safetensors(const std::filesystem::path& path, ModuleRef model,
                      const ProcessGroupManager& groups, const TensorNames& names = {});

/// Writes the whole parameters and buffers into `folder`, with model.safetensors.index.json, as
/// transformers reads them. A tied tensor is written once. It is all or nothing, as `save` is,
/// and it does not replace a checkpoint that has an optimizer or values.
void save_safetensors(const std::filesystem::path& folder, ModuleRef model,
                      const ProcessGroupManager& groups, const TensorNames& names = {});

}  // namespace shardwise
