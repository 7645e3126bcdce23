#pragma once

#include <optional>

#include "shardwise/training/safetensors.h"

// `TensorNames`, read in either direction. What these return has no wildcards.
namespace shardwise::detail {

/// Throws `ConfigError` if a rule's two names do not have the same wildcards.
void check_rules(const TensorNames& rules);

/// Where the file's tensor `stored` goes; nothing to skip it.
std::optional<TensorName> map_to_model(const TensorNames& rules, const std::string& stored);

/// What the model's tensor `name` is stored as, by rising first row; nothing to leave it out.
std::vector<TensorName> map_to_file(const TensorNames& rules, const std::string& name);

}  // namespace shardwise::detail
