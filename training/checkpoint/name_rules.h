#pragma once

#include <optional>

#include "shardwise/training/safetensors.h"
#include "util/dotted_path.h"

namespace shardwise::detail {

/// Applies `TensorNames` rules, in either direction. The returned names have no wildcards.
class NameRules {
 public:
  NameRules() = default;
  /// Throws `ConfigError` if a rule's two names do not have the same wildcards.
  explicit NameRules(TensorNames rules);

  /// The model's tensor that the file's tensor `stored` belongs to, or nullopt if it is skipped.
  std::optional<TensorName> to_model(const std::string& stored) const;
  /// The file's tensors that make up the model's tensor `name`, by first row. Empty if it is
  /// skipped.
  std::vector<TensorName> to_file(const std::string& name) const;

  /// Remembers, for the rest of the process, which of a loaded file's tensors kept their names
  /// although a rule that renamed others of them would rename these too when saving.
  void note_loaded(const std::vector<std::string>& stored_names) const;
  /// Says how `name` would be saved under another name than loading uses, because a more general
  /// rule hides its own rule, or its lack of one. Empty if it would not.
  std::string find_shadowed(const std::string& name) const;

 private:
  TensorNames rules_;
  PatternIndex by_stored_;
  PatternIndex by_name_;
};

}  // namespace shardwise::detail
