#pragma once

#include <cstddef>
#include <string>

namespace shardwise::detail {

constexpr size_t kMaxYamlBytes = 1'000'000;
constexpr size_t kMaxYamlDepth = 64;
constexpr size_t kMaxYamlValues = 1'000'000;          // with every alias expanded
constexpr size_t kMaxExpandedYamlBytes = 10'000'000;  // of those values

/// Throws `ConfigError` if `text` is too large or too deep with its aliases expanded, or has a
/// recursive alias. It builds no tree, so it is safe on any input, and a text that passes is safe
/// to load and walk. Syntax errors propagate as `YAML::Exception`.
void check_yaml_limits(const std::string& text, const std::string& file);

}  // namespace shardwise::detail
