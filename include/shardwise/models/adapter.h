#pragma once

#include <filesystem>

#include "shardwise/layers/lora.h"
#include "shardwise/models/decoder.h"

// LoRA adapters in PEFT's terms: its names for the layers, and its files.
namespace shardwise::models {

/// A new adapter, as PEFT's `LoraConfig` describes one.
struct AdapterOptions {
  /// PEFT's `r`.
  int64_t rank = 16;
  /// PEFT's `lora_alpha`. Unset, it is the rank.
  std::optional<double> alpha = {};
  /// PEFT's `target_modules`: the ends of the layers' paths in transformers, such as "q_proj".
  /// Empty means every Linear of the blocks.
  std::vector<std::string> targets = {};
};

/// The plan that gives a model of this config such an adapter. Throws `ConfigError` if one of the
/// targets names no layer.
///
///     sw::add_lora(model, sw::models::adapter_plan(model->config, {.rank = 8}));
std::vector<LoraEntry> adapter_plan(const Config& config, const AdapterOptions& options);

/// Whether any layer of the model has an adapter.
bool has_adapter(const CausalLM& model);

/// Adds the adapter in a folder that PEFT or `save_adapter` wrote, and freezes the rest of the
/// model. All ranks call it. A key of adapter_config.json that would change the logits is obeyed,
/// or refused by name with a `ConfigError`. It is up to you that `model` is the base that the file
/// names. A `lora_dropout` is only added to the config's `dropout_keys`.
void load_adapter(const std::filesystem::path& folder, CausalLM& model);

/// Writes the model's adapter as PEFT saves one. `base_model` is the hub's name for the model, or
/// its folder. All ranks call it. It replaces an earlier adapter.
void save_adapter(const std::filesystem::path& folder, const CausalLM& model,
                  const ProcessGroupManager& groups, const std::string& base_model);

}  // namespace shardwise::models
