#include "training/checkpoint/name_rules.h"

#include <c10/util/Synchronized.h>

#include <set>

#include "util/text.h"

namespace shardwise::detail {
namespace {

/// If `text` matches the pattern `from`, returns the pattern `to` with its wildcards filled in.
std::optional<std::string> substitute(std::string_view text, std::string_view from,
                                      std::string_view to) {
  if (from.empty()) return std::nullopt;
  const auto wild = match_path(from, text);
  if (!wild) return std::nullopt;
  std::vector<std::string_view> elements;
  size_t next = 0;
  for (std::optional pattern = to; pattern;) {
    elements.push_back(take_element(pattern));
    if (elements.back().starts_with('*')) elements.back() = wild->at(next++);
  }
  return join(elements, ".");
}

/// The pattern's wildcards alone, such as "* **".
std::string wildcards_of(const std::string& text) {
  std::vector<std::string_view> wild;
  for (std::optional<std::string_view> pattern = text; pattern;) {
    const std::string_view element = take_element(pattern);
    if (element.find('*') == std::string_view::npos) continue;
    if (element != "*" && (element != "**" || pattern)) {
      throw ConfigError("names: in `" + text +
                        "`, make `*` a whole element, and `**` the last one");
    }
    wild.push_back(element);
  }
  return join(wild, " ");
}

/// Pairs of a name that was loaded as it is, and the name that the rules would save it under.
c10::Synchronized<std::set<std::pair<std::string, std::string>>> loaded_without_a_rule;

}  // namespace

NameRules::NameRules(TensorNames rules) : rules_(std::move(rules)) {
  for (const TensorName& rule : rules_) {
    by_stored_.add(rule.stored);
    by_name_.add(rule.name);
    if (wildcards_of(rule.stored) == wildcards_of(rule.name) || rule.stored.empty() ||
        rule.name.empty())
      continue;
    throw ConfigError("names: give `" + rule.stored + "` and `" + rule.name +
                      "` the same wildcards");
  }
}

std::optional<TensorName> NameRules::to_model(const std::string& stored) const {
  for (const size_t index : by_stored_.matches(stored)) {
    const TensorName& rule = rules_[index];
    const auto name = substitute(stored, rule.stored, rule.name);
    if (!name) continue;
    if (rule.name.empty()) return std::nullopt;
    return TensorName{stored, *name, rule.transpose, rule.first_row};
  }
  return TensorName{stored, stored};
}

std::vector<TensorName> NameRules::to_file(const std::string& name) const {
  std::map<int64_t, TensorName> parts;
  for (const size_t index : by_name_.matches(name)) {
    const TensorName& rule = rules_[index];
    const auto stored = substitute(name, rule.name, rule.stored);
    if (!stored) continue;
    const TensorName target{*stored, name, rule.transpose, rule.first_row};
    if (rule.first_row && !rule.stored.empty()) {
      parts.emplace(*rule.first_row, target);
    } else if (parts.empty()) {
      return rule.stored.empty() ? std::vector<TensorName>{} : std::vector{target};
    }
  }
  std::vector<TensorName> targets;
  targets.reserve(parts.size());
  for (const auto& part : parts) targets.push_back(part.second);
  return targets.empty() ? std::vector{TensorName{name, name}} : targets;
}

void NameRules::note_loaded(const std::vector<std::string>& stored_names) const {
  std::set<size_t> used;
  std::vector<std::string> kept;
  for (const std::string& stored : stored_names) {
    const std::vector<size_t> matches = by_stored_.matches(stored);
    matches.empty() ? kept.push_back(stored) : void(used.insert(matches[0]));
  }
  for (const std::string& name : kept) {
    const std::vector<size_t> matches = by_name_.matches(name);
    if (matches.empty() || !used.contains(matches[0])) continue;
    const TensorName& rule = rules_[matches[0]];
    const std::string saved = *substitute(name, rule.name, rule.stored);
    loaded_without_a_rule.withLock([&](auto& pairs) { pairs.emplace(name, saved); });
  }
}

std::string NameRules::find_shadowed(const std::string& name) const {
  const std::vector<size_t> matches = by_name_.matches(name);
  if (matches.empty() || rules_[matches[0]].first_row) return {};
  const TensorName& first = rules_[matches[0]];
  for (const size_t index : matches) {
    const TensorName& later = rules_[index];
    // A later rule that is as general, or more so, is an alternative or a fallback.
    if (match_path(later.name, first.name) || later.stored.empty()) continue;
    const std::string stored = *substitute(name, later.name, later.stored);
    const auto loaded = to_model(stored);
    if (!loaded || loaded->name != name || stored == substitute(name, first.name, first.stored))
      continue;
    return concat("`", name, "` is saved by the rule {\"", first.stored, "\", \"", first.name,
                  "\"}, which shadows the rule {\"", later.stored, "\", \"", later.name,
                  "\"}. To save it as `", stored, "`, put that rule first.");
  }
  const std::string saved = *substitute(name, first.name, first.stored);
  if (!loaded_without_a_rule.withLock([&](auto& pairs) { return pairs.contains({name, saved}); }))
    return {};
  return concat("`", name, "` was loaded under that name, but the rule {\"", first.stored, "\", \"",
                first.name, "\"} saves it as `", saved, "`. To keep its name, put the rule {\"",
                name, "\", \"", name, "\"} first.");
}

}  // namespace shardwise::detail
