#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/layers/module_ref.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// A rule that maps a file's tensor names to a model's. In both names, `*` matches one element of
/// the dotted path, and a final `**` matches all the rest. What the wildcards match in one name is
/// substituted into the other, in order.
///
///     {"h.*.mlp.c_fc.weight", "blocks.*.up.weight", /*transpose=*/true}
struct TensorName {
  /// The name in the file. If it is empty, the model's tensor is neither loaded nor saved.
  std::string stored;
  /// The name of the parameter or buffer. If it is empty, the file's tensor is skipped.
  std::string name;
  /// The file holds the matrix transposed, as GPT-2's files do.
  bool transpose = false;
  /// The file's tensor is one part of the model's fused tensor, and starts at this row of it. It
  /// ends where the next part starts.
  std::optional<int64_t> first_row = {};
};

/// The same rules serve for loading and for saving. The first rule that matches applies, and a
/// tensor that no rule matches keeps its name.
using TensorNames = std::vector<TensorName>;

/// Fills every parameter and buffer in place, converting between floating dtypes. All ranks call
/// it, and each reads only its own shards. `path` is a file, an index of several files, or a folder
/// that holds model.safetensors or its index. A tied tensor may be stored under any of its names.
/// A quantized layer takes int8 with its scales, or floats, which are quantized as they are read.
///
/// It checks everything first. Missing, extra and misshapen tensors are listed in one
/// `CheckpointError`, which all ranks get, and the model is left as it was. Checksums, if the
/// file has them, are compared as it is read.
void load_safetensors(const std::filesystem::path& path, ModuleRef model,
                      const ProcessGroupManager& groups, const TensorNames& names = {});

/// Writes the unsharded parameters and buffers into `folder`, with model.safetensors.index.json, in
/// the form that Hugging Face's transformers reads. A tied tensor is written once. It is atomic, as
/// `save` is, and it does not replace a checkpoint that has an optimizer or values.
void save_safetensors(const std::filesystem::path& folder, ModuleRef model,
                      const ProcessGroupManager& groups, const TensorNames& names = {});

/// All tensors of a file, an index or a folder, whole and on the CPU. It does not communicate, and
/// throws `CheckpointError`.
std::map<std::string, at::Tensor> read_safetensors(const std::filesystem::path& path);

/// Writes one file, which takes the place of an earlier one only once it is complete. One rank
/// calls it. It throws `CheckpointError`.
void write_safetensors(const std::filesystem::path& file,
                       const std::map<std::string, at::Tensor>& tensors);

}  // namespace shardwise
