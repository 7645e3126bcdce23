#include "config.h"

#include <nlohmann/json.hpp>

#include <fstream>
#include <set>

namespace lm {
namespace {

using Json = nlohmann::json;

/// A missing key and a null are the same.
template <typename T>
T get(const Json& json, const std::string& key, std::optional<T> fallback = std::nullopt) {
  if (!json.contains(key) || json[key].is_null()) {
    if (fallback) return *fallback;
    throw std::runtime_error("`" + key + "` is missing");
  }
  try {
    return json[key].get<T>();
  } catch (const Json::type_error&) {
    throw std::runtime_error("`" + key + "` cannot be " + json[key].dump());
  }
}

int64_t size(const Json& json, const std::string& key, std::optional<int64_t> fallback = {}) {
  const auto value = get<int64_t>(json, key, fallback);
  if (value < 1) throw std::runtime_error("`" + key + "` must be 1 or more");
  return value;
}

void refuse_if(bool asked, const std::string& what) {
  if (asked) throw std::runtime_error(what + " is not supported");
}

void read_gpt2(const Json& json, Config& config) {
  config.context = size(json, "n_positions");
  config.blocks = size(json, "n_layer");
  config.width = size(json, "n_embd");
  config.hidden = size(json, "n_inner", 4 * config.width);
  config.heads = config.key_value_heads = size(json, "n_head");
  refuse_if(config.width % config.heads != 0, "an `n_head` that does not divide `n_embd`");
  config.head_width = config.width / config.heads;
  config.activation = get<std::string>(json, "activation_function", "gelu_new");
  config.norm_epsilon = get<double>(json, "layer_norm_epsilon", 1e-5);
  config.tied = get<bool>(json, "tie_word_embeddings", true);
  config.scale_by_head_width = get<bool>(json, "scale_attn_weights", true);
  config.scale_by_depth = get<bool>(json, "scale_attn_by_inverse_layer_idx", false);
  refuse_if(get<bool>(json, "add_cross_attention", false), "`add_cross_attention`");
}

void read_rope(const Json& json, Config& config) {
  const Json rope = get<Json>(
      json, "rope_parameters",
      std::make_optional(get<Json>(json, "rope_scaling", std::make_optional(Json::object()))));
  config.rope_theta = get<double>(rope, "rope_theta", get<double>(json, "rope_theta", 10000));
  const auto type = get<std::string>(rope, "rope_type", get<std::string>(rope, "type", "default"));
  refuse_if(type != "default" && type != "llama3", "the rope type `" + type + "`");
  refuse_if(get<double>(rope, "partial_rotary_factor",
                        get<double>(json, "partial_rotary_factor", 1)) != 1,
            "`partial_rotary_factor`");
  refuse_if(get<bool>(json, "rope_interleaved", false), "`rope_interleaved`");
  if (type == "llama3") {
    config.rope_scaling = {get<double>(rope, "factor"), get<double>(rope, "low_freq_factor"),
                           get<double>(rope, "high_freq_factor"),
                           get<double>(rope, "original_max_position_embeddings")};
  }
}

void read_llama(const Json& json, Config& config) {
  config.family = Family::Llama;
  config.context = size(json, "max_position_embeddings", 2048);
  config.blocks = size(json, "num_hidden_layers");
  config.width = size(json, "hidden_size");
  config.hidden = size(json, "intermediate_size");
  config.heads = size(json, "num_attention_heads");
  config.key_value_heads = size(json, "num_key_value_heads", config.heads);
  refuse_if(config.heads % config.key_value_heads != 0,
            "a `num_key_value_heads` that does not divide `num_attention_heads`");
  config.head_width = size(json, "head_dim", config.width / config.heads);
  refuse_if(config.head_width % 2 != 0, "an odd `head_dim`");
  config.activation = get<std::string>(json, "hidden_act", "silu");
  config.norm_epsilon = get<double>(json, "rms_norm_eps", 1e-6);
  config.tied = get<bool>(json, "tie_word_embeddings", false);
  config.attention_bias = get<bool>(json, "attention_bias", false);
  config.mlp_bias = get<bool>(json, "mlp_bias", false);
  read_rope(json, config);
}

}  // namespace

Config Config::from_file(const std::filesystem::path& path) try {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("it cannot be read");
  const Json json = Json::parse(file);
  const auto type = get<std::string>(json, "model_type");
  refuse_if(type != "gpt2" && type != "llama",
            "`" + type + "`, a model type other than gpt2 and llama,");
  refuse_if(json.contains("quantization_config"), "`quantization_config`");
  Config config;
  config.vocabulary = size(json, "vocab_size");
  (type == "gpt2" ? read_gpt2 : read_llama)(json, config);
  const std::set<std::string> known = {"gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"};
  refuse_if(!known.contains(config.activation), "the activation `" + config.activation + "`");
  return config;
} catch (const std::exception& error) {
  throw std::runtime_error(path.string() + ": " + error.what());
}

}  // namespace lm
