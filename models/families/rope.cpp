// The keys of rotary positions, with the precedence that they have in transformers.

#include "families/family.h"

namespace shardwise::models::detail {
namespace {

void read_yarn(const ConfigFile& file, Rope& rope) {
  const auto amplitude = [&](double weight) {
    return rope.factor <= 1 ? 1 : 0.1 * weight * std::log(rope.factor) + 1;
  };
  const auto unless_zero = [&](const char* key, double fallback) {
    return file.get<double>(key, 0) == 0 ? fallback : file.positive(key);
  };
  const double own = unless_zero("mscale", 0), all = unless_zero("mscale_all_dim", 0);
  rope.amplitude = file.get<double>(
      "attention_factor", own > 0 && all > 0 ? amplitude(own) / amplitude(all) : amplitude(1));
  rope.low_turns = unless_zero("beta_slow", 1);
  rope.high_turns = unless_zero("beta_fast", 32);
  rope.truncates = file.get<bool>("truncate", true);
}

void read_longrope(const ConfigFile& file, Rope& rope) {
  const auto factors = [&](const std::string& key) {
    auto values = file.get<std::vector<double>>(key);
    refuse_if(std::ssize(values) != rope.width / 2 || std::ranges::min(values) <= 0,
              "a `" + key + "` other than one positive number for each pair of rotated features");
    return values;
  };
  rope.short_factors = factors("short_factor");
  rope.long_factors = factors("long_factor");
  const double growth = std::log(std::max(rope.factor, 1.0));
  rope.amplitude =
      file.get<double>("attention_factor", std::sqrt(1 + growth / std::log(rope.original_context)));
}

}  // namespace

Rope read_rope_parameters(const ConfigFile& file, const Config& config, bool may_be_partial) {
  const double share = file.positive("partial_rotary_factor", 1);
  refuse_if(share > 1 || (share < 1 && !may_be_partial), "this `partial_rotary_factor`");
  Rope rope{.width = static_cast<int64_t>(static_cast<double>(config.head_width) * share),
            .theta = file.positive("rope_theta")};
  refuse_if(
      rope.width % 2 != 0 || rope.width == 0,
      "a `head_dim` or `partial_rotary_factor` that rotates an odd number of features, or none,");
  const auto type = file.get<std::string>("rope_type", file.get<std::string>("type", "default"));
  if (type == "default") {
    refuse_if(file.get<double>("factor", 1) != 1, "a `factor` without a `rope_type` that scales");
    return rope;
  }
  if (type == "linear") {
    rope.type = RopeType::Linear;
    rope.factor = file.positive("factor");
    return rope;
  }
  rope.original_context = file.size("original_max_position_embeddings", config.context);
  if (type == "llama3") {
    rope.type = RopeType::Llama3;
    rope.factor = file.positive("factor");
    rope.low_turns = file.positive("low_freq_factor");
    rope.high_turns = file.positive("high_freq_factor");
    return rope;
  }
  refuse_if(type != "yarn" && type != "longrope", "the rope type `" + type + "`");
  rope.factor = file.positive(
      "factor", static_cast<double>(config.context) / static_cast<double>(rope.original_context));
  rope.type = type == "yarn" ? RopeType::Yarn : RopeType::LongRope;
  (type == "yarn" ? read_yarn : read_longrope)(file, rope);
  return rope;
}

Rope read_rope(const ConfigFile& file, const Config& config, bool may_be_partial) {
  // The older `rope_scaling` replaces the whole of `rope_parameters`.
  const std::string key =
      file.object("rope_scaling").json().empty() ? "rope_parameters" : "rope_scaling";
  nlohmann::json rope = file.object(key).json();
  refuse_if(std::ranges::any_of(rope, &nlohmann::json::is_object),
            "`" + key + "` for each layer type");
  if (!ConfigFile(rope).has("rope_theta"))
    rope["rope_theta"] = file.get<double>("rope_theta", 10000);
  // Unlike `rope_theta`, these win where they are at the top level.
  for (const char* outer : {"original_max_position_embeddings", "partial_rotary_factor"}) {
    if (file.has(outer)) rope[outer] = file.json()[outer];
  }
  return read_rope_parameters(ConfigFile(rope), config, may_be_partial);
}

}  // namespace shardwise::models::detail
