#include "families/family.h"

namespace shardwise::models::detail {
namespace {

nlohmann::json qwen_defaults() {
  return {{"hidden_act", "silu"},
          {"num_key_value_heads", 32},
          {"max_position_embeddings", 32768},
          {"sliding_window", 4096}};
}

void read_qwen2(const ConfigFile& file, Config& config) {
  read_llama_shape(file, config);
  config.qkv_bias = true;
  config.rope = read_rope(file, config);
  const bool has_windows = file.get<bool>("use_sliding_window", false);
  const auto full_layers = file.get<int64_t>("max_window_layers", 28);
  read_windows(file, config, has_windows ? optional_size(file, "sliding_window") : std::nullopt,
               [&](int64_t depth) { return depth >= full_layers; });
}

void read_qwen3(const ConfigFile& file, Config& config) {
  read_qwen2(file.with_defaults({{"head_dim", 128}}), config);
  config.qkv_bias = config.out_bias = file.get<bool>("attention_bias", false);
  config.head_norms = true;
}

void read_qwen3_moe(const ConfigFile& file, Config& config) {
  read_llama_shape(file, config);
  config.qkv_bias = config.out_bias = file.get<bool>("attention_bias", false);
  config.head_norms = true;
  config.rope = read_rope(file, config);
  const bool slides = file.get<bool>("use_sliding_window", false);
  read_uniform_window(file, config, slides ? optional_size(file, "sliding_window") : std::nullopt);
  Experts experts =
      read_experts(file, file.size("moe_intermediate_size", 768), /*default_count=*/128);
  experts.renormalizes = file.get<bool>("norm_topk_prob", false);
  const auto listed = file.get<std::vector<int64_t>>("mlp_only_layers", std::vector<int64_t>());
  const int64_t step = file.size("decoder_sparse_step", 1);
  for (int64_t depth = 0; depth < config.blocks; ++depth) {
    if ((depth + 1) % step != 0 || std::ranges::count(listed, depth) > 0)
      experts.dense_blocks.push_back(depth);
  }
  config.experts = experts;
}

TensorNames qwen3_moe_names(const Config& config) {
  return names_with_experts(config, "mlp", {"gate_proj", "up_proj", "down_proj"});
}

}  // namespace

Family qwen2_family() {
  return {"qwen2", {"Qwen2ForCausalLM"}, qwen_defaults(), read_qwen2, llama_names};
}

Family qwen3_family() {
  return {"qwen3", {"Qwen3ForCausalLM"}, qwen_defaults(), read_qwen3, llama_names};
}

Family qwen3_moe_family() {
  nlohmann::json defaults = qwen_defaults();
  defaults.update({{"num_key_value_heads", 4}, {"num_experts_per_tok", 8}});
  return {"qwen3_moe", {"Qwen3MoeForCausalLM"}, defaults, read_qwen3_moe, qwen3_moe_names};
}

}  // namespace shardwise::models::detail
