#include "adapters/adapter_config.h"

#include <c10/util/StringUtil.h>

#include <fstream>
#include <regex>
#include <set>

#include "config_file.h"
#include "folder.h"
#include "shardwise/errors.h"

namespace shardwise::models::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

/// The standard library compiles a regular expression by recursion.
constexpr size_t kMaxPatternLength = 4096;

bool is_empty_string(const Json& value) {
  return value.is_string() && value.get_ref<const std::string&>().empty();
}

/// PEFT turns a feature off with any of these.
bool is_off(const Json& value) { return value.empty() || value == false || is_empty_string(value); }

void refuse_other_features(const ConfigFile& file) {
  static const std::set<std::string> read_here = {"alpha_pattern",   "bias",
                                                  "exclude_modules", "init_lora_weights",
                                                  "layers_pattern",  "layers_to_transform",
                                                  "lora_alpha",      "lora_dropout",
                                                  "peft_type",       "r",
                                                  "rank_pattern",    "target_modules",
                                                  "task_type",       "use_rslora"};
  // These name the base model, or do not change what a loaded adapter computes.
  static const std::set<std::string> harmless = {"auto_mapping",        "base_model_name_or_path",
                                                 "ensure_weight_tying", "eva_config",
                                                 "fan_in_fan_out",      "inference_mode",
                                                 "megatron_core",       "peft_version",
                                                 "qalora_group_size",   "revision",
                                                 "runtime_config"};
  const auto type = file.get<std::string>("peft_type");
  refuse_if(type != "LORA", "the `peft_type` `" + type + "`");
  const auto task = file.get<std::string>("task_type", "CAUSAL_LM");
  refuse_if(task != "CAUSAL_LM", "the `task_type` `" + task + "`");
  refuse_if(file.get<std::string>("bias", "none") != "none", "a `bias` other than \"none\"");
  if (const Json start = file.json().value("init_lora_weights", Json()); start.is_string()) {
    // The other starts change the base model's weights too.
    refuse_if(start != "gaussian" && start != "eva" && start != "orthogonal",
              "the `init_lora_weights` " + start.dump());
  }
  for (const auto& item : file.json().items()) {
    refuse_if(
        !read_here.contains(item.key()) && !harmless.contains(item.key()) && !is_off(item.value()),
        "`" + item.key() + "`");
  }
}

std::regex regex_of(const std::string& pattern, const std::string& key) try {
  refuse_if(pattern.size() > kMaxPatternLength,
            c10::str("a pattern of over ", kMaxPatternLength, " characters in `", key, "`"));
  return std::regex(pattern);
} catch (const std::regex_error&) {
  throw std::runtime_error("`" + key +
                           "` has a regular expression that is not valid, or that only " +
                           "Python can read: " + pattern);
}

/// A key's values, of which there may be just one without a list.
template <typename T>
std::vector<T> list_of(const ConfigFile& file, const std::string& key) {
  if (!file.has(key) || is_empty_string(file.json()[key])) return {};
  return file.json()[key].is_array() ? file.get<std::vector<T>>(key)
                                     : std::vector{file.get<T>(key)};
}

using Selector = std::function<bool(const AdapterTarget&)>;

/// A list matches the ends of paths, and a string is a regular expression for a whole path.
Selector selector_of(const ConfigFile& file, const std::string& key) {
  const auto names = list_of<std::string>(file, key);
  if (!names.empty() && file.json()[key].is_string()) {
    return [pattern = regex_of(names[0], key)](const AdapterTarget& target) {
      return std::regex_match(target.theirs, pattern);
    };
  }
  return [names](const AdapterTarget& target) {
    return std::ranges::any_of(names, [&](const auto& name) { return target.has_name(name); });
  };
}

Selector read_targets(const ConfigFile& file, const Config& config) {
  const auto names = list_of<std::string>(file, "target_modules");
  const auto depths = list_of<int64_t>(file, "layers_to_transform");
  const bool is_string = file.json().value("target_modules", Json()).is_string();
  refuse_if(is_string && !depths.empty(),
            "`layers_to_transform` with a string in `target_modules`");
  Selector is_named = selector_of(file, "target_modules");
  if (!file.has("target_modules")) {
    const Json defaults =
        config.family == "gpt2" ? Json::array({"c_attn"}) : Json::array({"q_proj", "v_proj"});
    is_named = selector_of(ConfigFile({{"defaults", defaults}}), "defaults");
  } else if (is_string && !names.empty() &&
             std::regex_match(names[0], std::regex("all-linear", std::regex::icase))) {
    is_named = [](const AdapterTarget& target) { return target.depth.has_value(); };
  }
  std::string containers = c10::Join("|", list_of<std::string>(file, "layers_pattern"));
  if (containers.empty()) containers = ".*";
  const std::regex in_container =
      regex_of("(.*\\.)?(" + containers + ")\\.\\d+\\..*", "layers_pattern");
  return [=, is_excluded = selector_of(file, "exclude_modules")](const AdapterTarget& target) {
    if (is_excluded(target) || !is_named(target)) return false;
    if (depths.empty() || std::ranges::count(names, target.theirs) > 0) return true;
    return std::ranges::count(depths, target.depth) > 0 &&
           std::regex_match(target.theirs, in_container);
  };
}

/// `rank_pattern` or `alpha_pattern`. The first pattern that matches wins, so their order matters.
class Overrides {
 public:
  Overrides(const ConfigFile& file, const nlohmann::ordered_json& in_order, const std::string& key)
      : values_(file.object(key)) {
    if (!file.has(key)) return;
    for (const auto& item : in_order[key].items()) {
      patterns_.emplace_back(item.key(), regex_of("(.*\\.)?(" + item.key() + ")", key));
    }
  }

  template <typename T>
  T value_for(const AdapterTarget& target, T fallback) const {
    for (const auto& [text, pattern] : patterns_) {
      if (std::regex_match(target.theirs, pattern)) return values_.get<T>(text);
    }
    return fallback;
  }

 private:
  ConfigFile values_;
  std::vector<std::pair<std::string, std::regex>> patterns_;
};

[[noreturn]] void reject_file(const fs::path& folder, const std::exception& error) {
  throw ConfigError((folder / kAdapterConfig).string() + ": " + error.what());
}

}  // namespace

AdapterConfig read_adapter_config(const fs::path& folder, const Config& config) try {
  const ConfigFile file(read_json(folder / kAdapterConfig));
  refuse_other_features(file);
  const Selector is_adapted = read_targets(file, config);
  const auto in_order = nlohmann::ordered_json::parse(std::ifstream(folder / kAdapterConfig));
  const Overrides ranks(file, in_order, "rank_pattern");
  const Overrides alphas(file, in_order, "alpha_pattern");
  AdapterConfig adapter{{}, file.get<double>("lora_dropout", 0) > 0};
  for (const AdapterTarget& target : adapter_targets(config)) {
    if (!is_adapted(target)) continue;
    const int64_t rank = ranks.value_for(target, file.size("r", 8));
    refuse_if(rank < 1, "a rank below 1 in `rank_pattern`");
    const double alpha = alphas.value_for(target, file.get<double>("lora_alpha", 8));
    // rsLoRA scales by alpha / sqrt(rank).
    adapter.adapted.push_back(
        {target, rank, file.get<bool>("use_rslora", false) ? alpha * std::sqrt(rank) : alpha});
  }
  if (adapter.adapted.empty()) {
    throw std::runtime_error(
        "`target_modules` names no Linear layer of this model, and only those take adapters");
  }
  return adapter;
} catch (const std::exception& error) {
  reject_file(folder, error);
}

std::string read_base_model(const fs::path& folder) try {
  return ConfigFile(read_json(folder / kAdapterConfig))
      .get<std::string>("base_model_name_or_path", "");
} catch (const std::exception& error) {
  reject_file(folder, error);
}

Json adapter_config_json(const std::vector<AdaptedTarget>& adapted, const Config& config,
                         const std::string& base_model) {
  const AdaptedTarget& first = adapted.front();
  const auto number = [](double alpha) {  // some readers take only a whole number
    return std::trunc(alpha) == alpha && std::abs(alpha) < 1e9 ? Json(static_cast<int64_t>(alpha))
                                                               : Json(alpha);
  };
  Json json = {{"peft_type", "LORA"},
               {"task_type", "CAUSAL_LM"},
               {"base_model_name_or_path", base_model},
               {"r", first.rank},
               {"lora_alpha", number(first.alpha)},
               {"lora_dropout", 0.0},
               {"bias", "none"},
               {"fan_in_fan_out", config.family == "gpt2"},
               {"inference_mode", true},
               {"rank_pattern", Json::object()},
               {"alpha_pattern", Json::object()}};
  std::set<std::string> paths;
  std::set<std::string> names;
  for (const auto& [target, rank, alpha] : adapted) {
    paths.insert(target.theirs);
    names.insert(target.theirs.substr(target.theirs.rfind('.') + 1));
    if (rank != first.rank) json["rank_pattern"][target.theirs] = rank;
    if (alpha != first.alpha) json["alpha_pattern"][target.theirs] = number(alpha);
  }
  const auto named =
      std::ranges::count_if(adapter_targets(config), [&](const AdapterTarget& target) {
        return std::ranges::any_of(names,
                                   [&](const std::string& name) { return target.has_name(name); });
      });
  json["target_modules"] = named == std::ssize(paths) ? names : paths;
  return json;
}

}  // namespace shardwise::models::detail
