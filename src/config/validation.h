#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "shardwise/config/layout.h"

namespace shardwise::detail {

constexpr int64_t kMaxRanks = 1 << 20;
constexpr int64_t kMaxStages = 64;
constexpr int64_t kMaxLayers = 4096;  // of a pipeline
constexpr size_t kMaxNames = 64;      // of axes, and of groups

/// The names of the built-in groups, in the order of `ParallelMode`.
constexpr std::array<const char*, 4> kModeNames = {"world", "data", "model", "tensor"};

/// Whether it is a mode's name, or "pipeline" in a layout that has that key. Other layouts may have
/// an axis of their own with that name.
bool is_built_in(const std::string& name, const Layout& layout);
/// Whether `name` is a valid `style` for a plan entry.
bool is_style(const std::string& name);

/// Throws `ConfigError`, with the file and line of `key` if the layout came from a file.
[[noreturn]] void reject(const Layout& layout, const std::string& key, const std::string& problem);

/// The checks of the pipeline's keys, once the number of stages is known.
void validate_stages(const Layout& layout, int64_t stages);

/// Runs every check that does not depend on the world size, for layouts from files and from code.
void validate(const Layout& layout);

}  // namespace shardwise::detail
