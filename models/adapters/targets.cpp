#include "adapters/targets.h"

#include "families/family.h"
#include "shardwise/models/adapter.h"

namespace shardwise::models {

std::vector<detail::AdapterTarget> detail::adapter_targets(const Config& config) {
  const int64_t queries = config.heads * config.head_width;
  const int64_t keys = config.key_value_heads * config.head_width;
  std::vector<int64_t> up = {0, config.hidden};
  if (config.gated) up.push_back(2 * config.hidden);
  const std::vector<std::tuple<std::string, int64_t, std::vector<int64_t>>> layers = {
      {"attention.qkv", config.width, {0, queries, queries + keys, queries + 2 * keys}},
      {"attention.out", queries, {0, config.width}},
      {"mlp.up", config.width, up},
      {"mlp.down", config.hidden, {0, config.width}}};
  const TensorNames rules = family_of(config.family).names(config);
  std::vector<AdapterTarget> targets;
  for (int64_t depth = 0; depth < config.blocks; ++depth) {
    for (const auto& [name, in_features, starts] : layers) {
      if (name.starts_with("mlp") && config.has_experts(depth)) continue;
      for (const TensorName& rule : rules) {
        if (rule.name != "blocks.*." + name + ".*") continue;
        std::string theirs = rule.stored.substr(0, rule.stored.rfind('.'));
        theirs.replace(theirs.find('*'), 1, std::to_string(depth));
        targets.push_back(
            {theirs, c10::str("blocks.", depth, ".", name), depth, {}, in_features, starts});
        if (!rule.first_row) break;  // a later rule is for another spelling
        targets.back().segment = std::ranges::find(starts, *rule.first_row) - starts.begin();
      }
    }
  }
  targets.push_back({"lm_head", "head", {}, {}, config.width, {0, config.vocabulary}});
  return targets;
}

std::vector<LoraEntry> adapter_plan(const Config& config, const AdapterOptions& options) {
  const auto targets = detail::adapter_targets(config);
  for (const std::string& name : options.targets) {
    if (std::ranges::any_of(targets, [&](const auto& one) { return one.has_name(name); })) continue;
    std::vector<std::string> known;
    for (const detail::AdapterTarget& target : targets) {
      const std::string last = target.theirs.substr(target.theirs.rfind('.') + 1);
      if (std::ranges::count(known, last) == 0) known.push_back(last);
    }
    throw ConfigError(c10::str("the target `", name,
                               "` is no Linear layer of this model, which has ",
                               c10::Join(", ", known)));
  }
  std::vector<LoraEntry> plan;
  for (const detail::AdapterTarget& target : targets) {
    const auto means_it = [&](const std::string& name) { return target.has_name(name); };
    if (options.targets.empty() ? target.depth.has_value()
                                : std::ranges::any_of(options.targets, means_it))
      plan.push_back(target.entry(options.rank, options.alpha));
  }
  return plan;
}

}  // namespace shardwise::models
