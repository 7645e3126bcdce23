#pragma once

#include <optional>

#include "shardwise/training/safetensors.h"

// Applies `TensorNames` rules, in either direction. The returned names have no wildcards.
namespace shardwise::detail {

/// Throws `ConfigError` if a rule's two names do not have the same wildcards.
void check_rules(const TensorNames& rules);

/// The model's tensor that the file's tensor `stored` belongs to, or nullopt if it is skipped.
std::optional<TensorName> map_to_model(const TensorNames& rules, const std::string& stored);

/// The file's tensors that make up the model's tensor `name`, by first row. Empty if it is skipped.
std::vector<TensorName> map_to_file(const TensorNames& rules, const std::string& name);

}  // namespace shardwise::detail
