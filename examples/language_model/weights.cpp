// Where transformers' tensors go in the model.

#include <regex>

#include "model.h"

namespace lm {
namespace {

/// `from` is a regular expression for a whole name, and `to` may use its groups.
struct Rule {
  std::string from;
  std::string to;  // empty: skip
  bool transpose = false;
  std::optional<int64_t> first_row = {};
};

std::vector<Rule> gpt2_rules() {
  const std::string body = R"((?:transformer\.)?)";
  const std::string block = body + R"(h\.(\d+)\.)";
  std::vector<Rule> rules = {{body + R"(wte\.weight)", "tokens.weight"},
                             {body + R"(wpe\.weight)", "positions.weight"},
                             {body + R"(ln_f\.(\w+))", "norm.$1"},
                             {block + R"(ln_1\.(\w+))", "blocks.$1.attention_norm.$2"},
                             {block + R"(ln_2\.(\w+))", "blocks.$1.mlp_norm.$2"},
                             {block + R"(attn\.(bias|masked_bias))", ""}};  // causal masks
  for (const auto& [theirs, ours] : {std::pair{"attn.c_attn", "attention.qkv"},
                                     {"attn.c_proj", "attention.out"},
                                     {"mlp.c_fc", "mlp.up"},
                                     {"mlp.c_proj", "mlp.down"}}) {
    rules.push_back(
        {block + theirs + R"(\.weight)", c10::str("blocks.$1.", ours, ".weight"), true});
    rules.push_back({block + theirs + R"(\.bias)", c10::str("blocks.$1.", ours, ".bias")});
  }
  return rules;
}

std::vector<Rule> llama_rules(const Config& config) {
  const std::string block = R"(model\.layers\.(\d+)\.)";
  const int64_t queries = config.heads * config.head_width;
  const int64_t keys = config.key_value_heads * config.head_width;
  const auto part = [&](const char* theirs, const char* ours, std::optional<int64_t> row = {}) {
    return Rule{block + theirs + R"(\.(\w+))", c10::str("blocks.$1.", ours, ".$2"), false, row};
  };
  return {{R"(model\.embed_tokens\.weight)", "tokens.weight"},
          {R"(model\.norm\.weight)", "norm.weight"},
          {R"(.*rotary_emb\.inv_freq)", ""},
          part("input_layernorm", "attention_norm"),
          part("post_attention_layernorm", "mlp_norm"),
          part("self_attn.q_proj", "attention.qkv", 0),
          part("self_attn.k_proj", "attention.qkv", queries),
          part("self_attn.v_proj", "attention.qkv", queries + keys),
          part("self_attn.o_proj", "attention.out"),
          part("mlp.gate_proj", "mlp.up", 0),
          part("mlp.up_proj", "mlp.up", config.hidden),
          part("mlp.down_proj", "mlp.down")};
}

sw::TensorNames names_for(const Config& config) {
  auto rules = config.family == Family::Gpt2 ? gpt2_rules() : llama_rules(config);
  rules.push_back({R"(lm_head\.weight)", "head.weight"});
  std::vector<std::regex> patterns;
  patterns.reserve(rules.size());
  for (const Rule& rule : rules) patterns.emplace_back(rule.from);
  return [rules, patterns](const std::string& name) -> std::optional<sw::TensorName> {
    // std::regex recurses on each letter, and no real name is this long.
    for (size_t i = 0; i < rules.size() && name.size() < 1000; ++i) {
      std::smatch match;
      if (!std::regex_match(name, match, patterns[i])) continue;
      if (rules[i].to.empty()) return std::nullopt;
      return sw::TensorName{match.format(rules[i].to), rules[i].transpose, rules[i].first_row};
    }
    return sw::TensorName{name};
  };
}

}  // namespace

Model load_model(const std::filesystem::path& folder, const sw::ProcessGroupManager& groups,
                 const Options& options) {
  const Config config = Config::from_file(folder / "config.json");
  const sw::SkipInit skip;
  Model model(config, groups, options);
  sw::load_safetensors(folder, model, groups, names_for(config));
  model->to(groups.device());
  return model;
}

}  // namespace lm
