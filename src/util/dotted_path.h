#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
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

/// Many patterns as a trie, so that matching a path does not try each of them in turn.
class PatternIndex {
 public:
  /// Patterns are numbered from 0 as they are added.
  void add(std::string_view pattern) {
    size_t node = 0;
    for (std::optional rest = pattern; rest;) {
      node = nodes_[node].children.emplace(take_element(rest), nodes_.size()).first->second;
      if (node == nodes_.size()) nodes_.emplace_back();
    }
    nodes_[node].patterns.push_back(count_++);
  }

  /// The numbers of the patterns that `match_path` accepts for `path`, in rising order.
  std::vector<size_t> matches(std::string_view path) const {
    std::vector<size_t> found;
    collect(nodes_[0], path, found);
    std::sort(found.begin(), found.end());
    return found;
  }

 private:
  struct Node {
    std::map<std::string, size_t, std::less<>> children;
    std::vector<size_t> patterns;  // those that end here
  };

  void collect(const Node& node, std::optional<std::string_view> rest,
               std::vector<size_t>& found) const {
    if (!rest) return void(found.insert(found.end(), node.patterns.begin(), node.patterns.end()));
    const auto follow = [&](std::string_view element, std::optional<std::string_view> after) {
      const auto child = node.children.find(element);
      if (child != node.children.end()) collect(nodes_[child->second], after, found);
    };
    const std::string_view element = take_element(rest);
    if (element != "*" && element != "**") follow(element, rest);
    follow("*", rest);
    follow("**", std::nullopt);
  }

  std::vector<Node> nodes_ = std::vector<Node>(1);
  size_t count_ = 0;
};

}  // namespace shardwise::detail
