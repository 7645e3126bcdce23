#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "shardwise/config/layout.h"

namespace shardwise::detail {

constexpr int64_t kMaxRanks = 1 << 20;
constexpr size_t kMaxNames = 64;  // of axes, and of groups

/// The names of the built-in groups, in the order of `ParallelMode`.
constexpr std::array<const char*, 4> kModeNames = {"world", "data", "model", "tensor"};

bool is_mode_name(const std::string& name);
/// Whether `name` is a valid `style` for a plan entry.
bool is_style(const std::string& name);

/// Throws `ConfigError`, with the file and line of `key` if the layout came from a file.
[[noreturn]] void reject(const Layout& layout, const std::string& key, const std::string& problem);

/// Runs every check that does not depend on the world size, for layouts from files and from code.
void validate(const Layout& layout);

}  // namespace shardwise::detail
