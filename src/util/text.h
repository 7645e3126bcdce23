#pragma once

#include <charconv>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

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
  constexpr size_t kMostNamed = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i == kMostNamed) return concat(text, " and ", ranks.size() - i, " more");
    text += concat(i > 0 ? ", " : "", ranks[i]);
  }
  return text;
}

/// The number that all of `text` spells, if it does.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  Number value{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace shardwise::detail
