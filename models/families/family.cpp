#include "families/family.h"

#include <c10/util/StringUtil.h>

namespace shardwise::models::detail {

const Family& family_of(const std::string& model_type) {
  static const std::vector<Family> families = {
      gpt2_family(),   llama_family(), qwen2_family(),   qwen3_family(),    mistral_family(),
      gemma3_family(), phi3_family(),  mixtral_family(), qwen3_moe_family()};
  std::vector<std::string> known;
  for (const Family& family : families) {
    if (family.model_type == model_type) return family;
    known.push_back(family.model_type);
  }
  throw std::runtime_error(c10::str("the `model_type` `", model_type,
                                    "` is not supported; these are: ", c10::Join(", ", known)));
}

std::optional<int64_t> optional_size(const ConfigFile& file, const std::string& key) {
  return file.has(key) ? std::optional(file.size(key)) : std::nullopt;
}

std::string read_activation(const ConfigFile& file, const std::string& key) {
  const std::array known = {"gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"};
  auto name = file.get<std::string>(key);
  refuse_if(std::ranges::find(known, name) == known.end(),
            "the activation `" + name + "` in `" + key + "`");
  return name;
}

std::vector<std::string> keys_above_zero(const ConfigFile& file, std::vector<std::string> keys) {
  std::erase_if(keys, [&](const std::string& key) { return file.get<double>(key, 0) <= 0; });
  return keys;
}

void read_windows(const ConfigFile& file, Config& config, std::optional<int64_t> window,
                  const std::function<bool(int64_t)>& slides) {
  const bool is_listed = file.has("layer_types");
  const auto types = file.get<std::vector<std::string>>("layer_types", std::vector<std::string>());
  refuse_if(is_listed && std::ssize(types) != config.blocks,
            "a `layer_types` without one entry for each layer");
  for (int64_t depth = 0; depth < config.blocks; ++depth) {
    const bool has_window =
        is_listed ? types[depth] == "sliding_attention" : window && slides(depth);
    if (is_listed) {
      refuse_if(!has_window && types[depth] != "full_attention",
                "`" + types[depth] + "` in `layer_types`");
      refuse_if(has_window && !window, "`sliding_attention` in `layer_types` without a window");
    }
    config.windows.push_back(has_window ? *window : 0);
  }
}

// transformers' masks and KV cache read these keys for every model, whatever its config class
// lists.
void refuse_windows(const ConfigFile& file, const Config& config) {
  if (file.has("layer_types")) {  // it overrides the window's size
    for (const std::string& type : file.get<std::vector<std::string>>("layer_types")) {
      refuse_if(type != "full_attention", "`" + type + "` in `layer_types`");
    }
    return;
  }
  refuse_if(file.get<int64_t>("sliding_window", config.context) < config.context,
            "`sliding_window` below the context length");
}

}  // namespace shardwise::models::detail
