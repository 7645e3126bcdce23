#pragma once

#include <cstddef>
#include <string>

namespace shardwise::detail {

constexpr size_t kMaxYamlBytes = 1'000'000;
constexpr size_t kMaxYamlDepth = 64;
constexpr size_t kMaxYamlValues = 1'000'000;  // with every alias written out

/// Throws `ConfigError` if `text` is too large, too deep, or aliased without bound. It builds no
/// tree, so whatever passes can be walked safely. Syntax errors leave as `YAML::Exception`.
void check_yaml_limits(const std::string& text, const std::string& file);

}  // namespace shardwise::detail
