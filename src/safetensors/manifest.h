#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwise::detail {

/// The newest checkpoint format that this release reads, and the one that it writes.
constexpr int64_t kFormatVersion = 1;
constexpr const char* kIndexName = "model.safetensors.index.json";
constexpr const char* kSingleFileName = "model.safetensors";

/// Maps each tensor's name to its file, as a relative path inside the index's folder.
using FileMap = std::map<std::string, std::string>;

/// The contents of a checkpoint's index file. docs/reference/checkpoints.md describes the format.
struct Manifest {
  struct Group {
    std::map<std::string, double> options;  // 0 or 1 for a flag
    std::vector<std::string> parameters;
  };
  struct Optimizer {
    std::string kind;
    std::vector<Group> groups;
  };

  FileMap weights;
  uint64_t weight_bytes = 0;
  /// 0 if another program wrote the index. The rest is read only for a version that we know.
  int64_t version = 0;
  std::string id;  // of the save; its files have it in their names
  FileMap state;
  std::map<std::string, std::string> tied;         // from an alias to the name that is stored
  std::map<std::string, std::string> value_types;  // by key
  std::optional<Optimizer> optimizer;
  /// Whether the weights hold such values. Earlier releases do not say.
  std::optional<bool> has_nan;
  std::optional<bool> has_infinity;
};

/// An invalid index throws a `CheckpointError`, to which the caller adds the file's path.
Manifest parse_manifest(std::string_view json);
std::string format_manifest(const Manifest& manifest);

std::string random_save_id();
bool is_save_id(std::string_view text);

}  // namespace shardwise::detail
