#pragma once

#include "config_file.h"
#include "shardwise/models/config.h"
#include "shardwise/training/safetensors.h"

namespace shardwise::models::detail {

/// What one `model_type` of transformers means.
struct Family {
  std::string model_type;
  /// The classes that `architectures` may name.
  std::vector<std::string> architectures;
  /// The values that transformers gives to absent keys.
  nlohmann::json defaults;
  /// Reads or refuses each key that transformers' code for the family reads.
  void (*read)(const ConfigFile&, Config&);
  /// Where the tensors of its files go.
  TensorNames (*names)(const Config&);
};

/// Throws, listing the families, if there is none of that name.
const Family& family_of(const std::string& model_type);

Family gemma3_family();
Family gpt2_family();
Family llama_family();
Family mistral_family();
Family mixtral_family();
Family phi3_family();
Family qwen2_family();
Family qwen3_family();
Family qwen3_moe_family();

// Parts that several families share.

/// The sizes, activation, RMSNorm, tie and padding of a decoder like Llama. It sets no bias.
void read_llama_shape(const ConfigFile& file, Config& config,
                      const std::string& activation_key = "hidden_act");
/// `rope_parameters`, or the older keys. Only if `may_be_partial` can it turn a part of each head.
Rope read_rope(const ConfigFile& file, const Config& config, bool may_be_partial = false);
/// One object of RoPE parameters, which has its `rope_theta`.
Rope read_rope_parameters(const ConfigFile& rope, const Config& config,
                          bool may_be_partial = false);
/// Gives a window to the blocks that `layer_types` says or, without that key, for which `slides`.
void read_windows(const ConfigFile& file, Config& config, std::optional<int64_t> window,
                  const std::function<bool(int64_t depth)>& slides);
/// For a family whose blocks all have the same window, or none.
void read_uniform_window(const ConfigFile& file, Config& config, std::optional<int64_t> window);
/// Their numbers, and the weight of the load-balancing loss.
Experts read_experts(const ConfigFile& file, int64_t hidden, int64_t default_count);
/// For a family in which every token attends to all those before it.
void refuse_windows(const ConfigFile& file, const Config& config);
std::optional<int64_t> optional_size(const ConfigFile& file, const std::string& key);
std::string read_activation(const ConfigFile& file, const std::string& key);
std::vector<std::string> keys_above_zero(const ConfigFile& file, std::vector<std::string> keys);

/// The rule for all tensors of one module in each block, under Llama's prefix.
TensorName block_rule(const std::string& theirs, const std::string& ours,
                      std::optional<int64_t> first_row = {});
/// The names of Llama and, if the config has head norms, of Qwen3.
TensorNames llama_names(const Config& config);
/// The same, with the router and the experts in `module`. `layers` are an expert's gate, up and
/// down.
TensorNames names_with_experts(const Config& config, const std::string& module,
                               const std::array<std::string, 3>& layers);

}  // namespace shardwise::models::detail
