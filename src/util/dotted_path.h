#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

// Names such as `blocks.0.mlp`, and the patterns that plans and checkpoints give for them.
namespace shardwise::detail {

/// Removes and returns the first element of `path`, which becomes `nullopt` after the last one.
inline std::string_view take_element(std::optional<std::string_view>& path) {
  const size_t dot = path->find('.');
  const std::string_view element = path->substr(0, dot);
  path = dot == std::string_view::npos ? std::nullopt : std::optional(path->substr(dot + 1));
  return element;
}

/// If `path` matches `pattern`, returns the text that each wildcard matched. `*` matches one
/// element, and `**` all the remaining ones.
inline std::optional<std::vector<std::string_view>> match_path(std::string_view pattern,
                                                               std::string_view path) {
  std::vector<std::string_view> wild;
  std::optional rest = path;
  for (std::optional wanted = pattern; wanted;) {
    if (!rest) return std::nullopt;
    const std::string_view element = take_element(wanted);
    if (element == "**") {
      wild.push_back(*std::exchange(rest, std::nullopt));
    } else if (element == "*") {
      wild.push_back(take_element(rest));
    } else if (element != take_element(rest)) {
      return std::nullopt;
    }
  }
  if (rest) return std::nullopt;
  return wild;
}

}  // namespace shardwise::detail
