// What the families with a mixture of experts share.

#include <c10/util/StringUtil.h>

#include "families/family.h"

namespace shardwise::models::detail {

Experts read_experts(const ConfigFile& file, int64_t hidden, int64_t default_count) {
  // Each expert has a name rule for each of its tensors.
  constexpr int64_t kMaxExpertsInFiles = 4096;
  const int64_t count = file.size("num_local_experts", file.size("num_experts", default_count));
  refuse_if(file.size("num_experts", count) != count,
            "a `num_experts` that differs from `num_local_experts`");
  refuse_if(count > kMaxExpertsInFiles, c10::str("more than ", kMaxExpertsInFiles, " experts"));
  Experts experts{count, file.size("num_experts_per_tok"), hidden};
  refuse_if(experts.per_token > count, "a `num_experts_per_tok` above the number of experts");
  if (file.get<bool>("output_router_logits", false)) {
    experts.balancing_weight = file.get<double>("router_aux_loss_coef", 0.001);
    refuse_if(experts.balancing_weight < 0, "a `router_aux_loss_coef` below 0");
  }
  return experts;
}

void read_uniform_window(const ConfigFile& file, Config& config, std::optional<int64_t> window) {
  read_windows(file, config, window, [](int64_t) { return true; });
  // transformers' cache would obey the list, and its masks would not.
  refuse_if(std::ranges::count(config.windows, window.value_or(0)) != config.blocks,
            "a `layer_types` that differs from `sliding_window`");
}

TensorNames names_with_experts(const Config& config, const std::string& module,
                               const std::array<std::string, 3>& layers) {
  TensorNames rules = llama_names(config);
  if (!config.experts) return rules;
  const auto& [gate, up, down] = layers;
  const int64_t hidden = config.experts->hidden;
  rules.push_back(block_rule(module + ".gate", "mixture.router"));
  for (int64_t expert = 0; expert < config.experts->count; ++expert) {
    const std::string prefix = c10::str(module, ".experts.", expert, ".");
    rules.push_back(block_rule(prefix + gate, "mixture.up", 2 * expert * hidden));
    rules.push_back(block_rule(prefix + up, "mixture.up", (2 * expert + 1) * hidden));
    rules.push_back(block_rule(prefix + down, "mixture.down", expert * config.width));
  }
  return rules;
}

}  // namespace shardwise::models::detail
