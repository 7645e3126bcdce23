#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>

#include "adapters/targets.h"

// PEFT's adapter_config.json.
namespace shardwise::models::detail {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";

/// A target that has an adapter, whose scale is `alpha / rank`.
struct AdaptedTarget {
  AdapterTarget target;
  int64_t rank;
  double alpha;
};

struct AdapterConfig {
  std::vector<AdaptedTarget> adapted;
  bool has_dropout;
};

/// Throws `ConfigError`, naming the file and the key, on what it cannot obey.
AdapterConfig read_adapter_config(const std::filesystem::path& folder, const Config& config);
/// The `base_model_name_or_path`; empty if there is none.
std::string read_base_model(const std::filesystem::path& folder);

nlohmann::json adapter_config_json(const std::vector<AdaptedTarget>& adapted, const Config& config,
                                   const std::string& base_model);

}  // namespace shardwise::models::detail
