#include "config/yaml_entry.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

std::string shorten(const std::string& text) {
  return text.size() > 60 ? text.substr(0, 60) + "..." : text;
}

size_t edit_distance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= to.size(); ++j) {
      const size_t replaced = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string> closest(const std::string& word, const std::vector<std::string>& known) {
  std::optional<std::string> best;
  size_t least = 3;
  for (const auto& candidate : known) {
    const size_t distance = edit_distance(word, candidate);
    if (distance < least && distance < word.size()) {
      least = distance;
      best = candidate;
    }
  }
  if (best || word.size() < 4) return best;
  for (const auto& candidate : known) {
    if (candidate.starts_with(word) || word.starts_with(candidate)) return candidate;
  }
  return std::nullopt;
}

std::string Entry::origin() const { return concat(file, ":", line); }

void Entry::fail(const std::string& problem) const { throw ConfigError(origin() + ": " + problem); }

void Entry::reject(const std::string& remedy) const {
  std::string shown = value.IsMap() ? "a mapping" : value.IsSequence() ? "a list" : "empty";
  if (value.IsScalar()) shown = "`" + shorten(value.Scalar()) + "`";
  const bool variable = shown.find('$') != std::string::npos;
  fail(concat("`", shorten(key), "` is ", shown, variable ? " (variables are not expanded)" : "",
              "; ", remedy));
}

void Entry::unknown(const std::vector<std::string>& known) const {
  const auto meant = closest(keyword(key), known);
  fail(concat("unknown key `", shorten(key), "`; ",
              meant ? "did you mean `" + *meant + "`?" : "the keys here are " + join(known)));
}

std::vector<Entry> Entry::entries(Keys keys, std::string_view only) const {
  if (is_null()) return {};
  if (!value.IsMap()) reject("write `key: value` lines under it, with a space after each colon");

  const auto identity = [&](const Entry& entry) {
    return keys == Keys::Keywords ? keyword(entry.key) : entry.key;
  };
  std::vector<Entry> written;
  std::map<std::string, int> lines;
  for (const auto& pair : value) {
    const Entry entry{file, pair.first.Mark().line + 1, pair.first.Scalar(), pair.second};
    if (!only.empty() && entry.key != "<<" && identity(entry) != only) continue;
    if (entry.key.empty()) entry.fail("a key is empty or is not plain text; give it a name");
    const auto [earlier, is_new] = lines.emplace(identity(entry), entry.line);
    if (!is_new && entry.key != "<<") {
      entry.fail(concat("duplicate key `", shorten(entry.key), "`, first given on line ",
                        earlier->second, "; remove one"));
    }
    written.push_back(entry);
  }

  // An explicit key overrides a merged one, and an earlier `<<` merge overrides a later one.
  std::vector<Entry> all;
  for (const Entry& entry : written) {
    if (entry.key != "<<") {
      all.push_back(entry);
      continue;
    }
    for (const Entry& source : entry.items()) {
      for (const Entry& merged : source.entries(keys, only)) {
        if (lines.emplace(identity(merged), merged.line).second) all.push_back(merged);
      }
    }
  }
  return all;
}

std::vector<Entry> Entry::items() const {
  if (!value.IsSequence()) return {*this};
  std::vector<Entry> all;
  for (const auto& item : value) all.push_back({file, line, key, item});
  return all;
}

std::string Entry::word() const { return value.IsNull() ? "null" : keyword(value.Scalar()); }

bool Entry::is_null() const { return word() == "null" || word() == "none"; }

std::string Entry::name() const {
  if (!value.IsScalar()) reject("give a name");
  return value.Scalar();
}

std::optional<double> Entry::number() const {
  std::string_view text = trim(value.Scalar());
  if (text.starts_with('+')) text.remove_prefix(1);
  const auto parsed = parse_number<double>(text);
  return parsed && std::isfinite(*parsed) ? parsed : std::nullopt;
}

std::optional<int64_t> Entry::integer() const {
  const auto parsed = number();
  if (!parsed || *parsed != std::floor(*parsed) || std::abs(*parsed) > 1e15) return std::nullopt;
  return static_cast<int64_t>(*parsed);
}

int64_t Entry::count() const {
  const auto parsed = integer();
  if (!parsed || *parsed < 1) reject("give a whole number of 1 or more");
  return *parsed;
}

bool Entry::boolean() const {
  const std::string text = word();
  if (text == "true" || text == "yes" || text == "on" || text == "1") return true;
  if (text == "false" || text == "no" || text == "off" || text == "0") return false;
  reject("write true or false");
}

}  // namespace shardwise::detail
