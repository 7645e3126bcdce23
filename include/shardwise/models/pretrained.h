#pragma once

#include <filesystem>

#include "shardwise/models/decoder.h"

namespace shardwise::models {

/// Builds the model in a folder that transformers or `save_pretrained` wrote, on `groups.device()`.
/// All ranks call it, and each reads only its part of the weights. Every key of config.json is
/// obeyed, or refused by name with a `ConfigError`. For an adapter's folder, it builds the model in
/// `base_folder(folder)` and loads the adapter into it.
CausalLM from_pretrained(const std::filesystem::path& folder, const ProcessGroupManager& groups,
                         const ModelOptions& options = {});

/// The folder that has the weights: `folder` itself or, if it holds only an adapter, the one that
/// the adapter names. Throws `ConfigError` if that is no local folder.
std::filesystem::path base_folder(const std::filesystem::path& folder);

/// Writes the model as transformers saves one, with the config, tokenizer and chat templates of the
/// folder `source` that it came from. All ranks call it. It replaces an earlier save. Only
/// `from_pretrained` can read the int8 weights of an int8 model.
///
/// Of a model with an adapter, it writes only the adapter and the tokenizer, as PEFT does. Those
/// name `base_model` as their base or, if that is empty, the model in `source`. So after
/// `merge_lora`, save the merged model before you add another adapter, and name that.
void save_pretrained(const std::filesystem::path& folder, const CausalLM& model,
                     const ProcessGroupManager& groups, const std::filesystem::path& source,
                     const std::string& base_model = {});

/// Throws `CheckpointError` if `save_pretrained` would refuse `folder`. It creates nothing, so call
/// it before you train.
void check_save_folder(const std::filesystem::path& folder, const std::filesystem::path& source,
                       bool for_adapter = false);

}  // namespace shardwise::models
