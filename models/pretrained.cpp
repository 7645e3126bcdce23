#include "shardwise/models/pretrained.h"

#include <malloc.h>
#include <unistd.h>

#include "adapters/adapter_config.h"
#include "families/family.h"
#include "first_rank.h"
#include "folder.h"
#include "shardwise/layers/skip_init.h"
#include "shardwise/models/adapter.h"

namespace shardwise::models {
namespace {

namespace fs = std::filesystem;

bool has_weights(const fs::path& folder) {
  return fs::exists(folder / "model.safetensors") ||
         fs::exists(folder / "model.safetensors.index.json");
}

/// An adapter's folder often has a tokenizer of its own, and otherwise uses its base model's.
fs::path tokenizer_folder(const fs::path& folder) {
  return fs::exists(folder / "tokenizer.json") ? folder : base_folder(folder);
}

}  // namespace

fs::path base_folder(const fs::path& folder) {
  if (!fs::exists(folder / detail::kAdapterConfig) || has_weights(folder)) return folder;
  std::string name = detail::read_base_model(folder);
  if (fs::is_directory(name)) return name;
  throw ConfigError((folder / detail::kAdapterConfig).string() + ": the base model `" + name +
                    "` is not a folder; download it, and call from_pretrained on that and then "
                    "load_adapter on this one");
}

CausalLM from_pretrained(const fs::path& folder, const ProcessGroupManager& groups,
                         const ModelOptions& given) {
  if (!fs::is_directory(folder)) {
    throw ConfigError("from_pretrained: there is no folder " + folder.string() +
                      "; download the model first, since the library does not");
  }
  const fs::path base = base_folder(folder);
  Config config = Config::from_file(base / "config.json");
  config.end_tokens = detail::read_end_tokens(base);
  if (base != folder) {
    for (const int64_t token : detail::read_end_tokens(folder)) {
      if (std::ranges::count(config.end_tokens, token) == 0) config.end_tokens.push_back(token);
    }
  }
  const bool has_adapter = fs::exists(folder / detail::kAdapterConfig);
  if (has_adapter) detail::read_adapter_config(folder, config);  // so that it is refused early
  ModelOptions options = given;
  options.int8 = given.int8 || config.is_int8;
  const SkipInit skip;
  CausalLM model(config, groups, options);
  load_safetensors(base, model, groups, detail::family_of(config.family).names(config));
  if (has_adapter) load_adapter(folder, model);
  model->to(groups.device());
  malloc_trim(0);  // the C library would keep the buffers of loading
  return model;
}

void check_save_folder(const fs::path& folder, const fs::path& source, bool for_adapter) {
  const auto refuse = [&](const std::string& why) {
    throw CheckpointError("cannot export to " + folder.string() + why);
  };
  if (!fs::exists(base_folder(source) / "config.json")) {
    refuse(", since " + source.string() +
           " has no config.json; give the folder that the model came from");
  }
  fs::path existing = fs::weakly_canonical(fs::absolute(folder));
  while (!fs::exists(existing)) existing = existing.parent_path();
  const bool holds_other_kind = for_adapter
                                    ? has_weights(folder) || fs::exists(folder / "config.json")
                                    : fs::exists(folder / detail::kAdapterConfig);
  if (!fs::is_directory(existing) || access(existing.c_str(), W_OK | X_OK) != 0 ||
      (fs::exists(folder) &&
       (fs::equivalent(folder, source) || fs::equivalent(folder, base_folder(source)))) ||
      fs::exists(folder / "model.safetensors") || holds_other_kind) {
    refuse("; give a writable folder that holds no other model, adapter or checkpoint");
  }
  for (const fs::path& name : detail::companion_files(folder)) {
    if (fs::exists(tokenizer_folder(source) / name)) continue;
    refuse(": transformers would take its " + name.string() +
           " for this model's; remove it, or give another folder");
  }
}

void save_pretrained(const fs::path& folder, const CausalLM& model,
                     const ProcessGroupManager& groups, const fs::path& source,
                     const std::string& base_model) {
  const bool is_adapter = has_adapter(model);
  std::string base_name = base_model;  // on the first rank, which alone writes it
  detail::on_first_rank(groups, [&] {
    check_save_folder(folder, source, is_adapter);
    if (base_name.empty() && fs::exists(source / detail::kAdapterConfig))
      base_name = detail::read_base_model(source);
    if (base_name.empty()) base_name = fs::absolute(source).lexically_normal();
  });
  if (is_adapter) {
    save_adapter(folder, model, groups, base_name);
  } else {
    save_safetensors(folder, model, groups,
                     detail::family_of(model->config.family).names(model->config));
  }
  detail::on_first_rank(groups, [&] {
    detail::copy_companion_files(folder, tokenizer_folder(source));
    if (is_adapter) return;
    nlohmann::json config = detail::read_json(base_folder(source) / "config.json");
    config["dtype"] = config["torch_dtype"] =
        std::string(c10::getDtypeNames(model->norm->weight.scalar_type()).first);
    const auto is_scale = [](const auto& buffer) { return buffer.key().ends_with("weight_scale"); };
    if (std::ranges::any_of(model->named_buffers(), is_scale)) {
      config["quantization_config"] = detail::int8_quantization_config();
    }
    detail::write_json(folder / "config.json", config);
  });
}

}  // namespace shardwise::models
