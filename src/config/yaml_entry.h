#pragma once

#include <yaml-cpp/yaml.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwise::detail {

/// The word in `known` that `word` is most likely a misspelling of.
std::optional<std::string> closest(const std::string& word, const std::vector<std::string>& known);

/// One `key: value` of a YAML file. Its readers throw `ConfigError` with the file and line.
struct Entry {
  std::string file;
  int line;
  std::string key;  // as written
  YAML::Node value;

  /// How keys are compared: `Keywords` are normalized by `keyword()`, and user-defined `Names`
  /// must match exactly.
  enum class Keys { Keywords, Names };

  std::string origin() const;
  [[noreturn]] void fail(const std::string& problem) const;
  /// Fails with "`key` is <value>; <remedy>".
  [[noreturn]] void reject(const std::string& remedy) const;
  /// Fails on this key, which is none of `known`.
  [[noreturn]] void unknown(const std::vector<std::string>& known) const;

  /// The entries of a mapping, with `<<` merges applied. With `only`, other keys are skipped.
  std::vector<Entry> entries(Keys keys, std::string_view only = {}) const;
  /// The items of a list, or a lone value as a list of one.
  std::vector<Entry> items() const;

  /// The value as a keyword: "null" if it is empty, and "" for a list or mapping.
  std::string word() const;
  bool is_null() const;
  std::string name() const;
  std::optional<double> number() const;
  std::optional<int64_t> integer() const;
  int64_t count() const;  // 1 or more
  bool boolean() const;
};

}  // namespace shardwise::detail
