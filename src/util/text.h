#pragma once

#include <algorithm>
#include <charconv>
#include <exception>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace shardwise::detail {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::ostringstream text;
  std::string_view before;
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

/// "rank 2" or "ranks 1, 3", cut short when there are many.
template <typename Range>
std::string name_ranks(const Range& ranks) {
  constexpr size_t kMaxNamed = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i == kMaxNamed) return concat(text, " and ", ranks.size() - i, " more");
    text += concat(i > 0 ? ", " : "", ranks[i]);
  }
  return text;
}

/// Groups a map from rank to text by its texts. For each of the first 16 distinct ones, it writes "
/// ranks 0, 2", `separator` and the text.
template <typename Texts>
std::string list_by_rank(const Texts& texts, std::string_view separator) {
  constexpr size_t kMaxListed = 16;
  std::vector<std::pair<std::string, std::vector<int>>> distinct;
  for (const auto& entry : texts) {
    auto same = std::find_if(distinct.begin(), distinct.end(),
                             [&](const auto& other) { return other.first == entry.second; });
    if (same == distinct.end()) same = distinct.insert(same, {entry.second, {}});
    same->second.push_back(entry.first);
  }
  distinct.resize(std::min(distinct.size(), kMaxListed));
  std::string listing;
  for (const auto& [text, ranks] : distinct)
    listing += concat("  ", name_ranks(ranks), separator, text);
  return listing;
}

/// The first line of an error from LibTorch, which may go on with a stack trace.
inline std::string first_line(const std::exception& error) {
  const std::string_view text = error.what();
  return std::string(text.substr(0, text.find('\n')));
}

inline std::string_view trim(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

/// Normalizes a keyword: trims it, lowers its case and replaces hyphens with underscores.
inline std::string keyword(std::string_view text) {
  std::string word(trim(text));
  for (char& letter : word) {
    if (letter == '-') letter = '_';
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return word;
}

/// Parses `text` as a number. Empty unless the whole text is one.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace shardwise::detail
