#pragma once

#include <optional>
#include <string>

namespace shardwise::detail {

/// Something that an editor or a web page left in a YAML text, and that is easy to overlook.
struct TypingMistake {
  int line;
  std::string remedy;
};

/// The first one outside comments. Valid YAML may have them, so use it only to explain an error.
/// Tabs count only with `is_syntax_error`.
std::optional<TypingMistake> find_typing_mistake(const std::string& text, bool is_syntax_error);

}  // namespace shardwise::detail
