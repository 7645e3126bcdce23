#include "config/typing_mistakes.h"

#include <array>
#include <sstream>

#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr std::array<std::pair<std::string_view, const char*>, 8> kLookalikes = {{
    {"\u00a0", "has a no-break space; type a plain space in its place"},
    {"\u202f", "has a no-break space; type a plain space in its place"},
    {"\u3000", "has a full-width space; type a plain space in its place"},
    {"\u200b", "has an invisible zero-width space; type the line again"},
    {"\uff1a", "has a full-width colon; type a plain `:` in its place"},
    {"\uff0c", "has a full-width comma; type a plain `,` in its place"},
    {"\u201c", "has curly quotes; type straight ones in their place"},
    {"\u2018", "has curly quotes; type straight ones in their place"},
}};

}  // namespace

std::optional<TypingMistake> find_typing_mistake(const std::string& text, bool is_syntax_error) {
  std::istringstream lines(text.starts_with("\ufeff") ? text.substr(3) : text);
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    line = line.substr(0, line.find('#'));
    if (trim(line).empty()) continue;
    if (trim(line).starts_with("```") || trim(line).starts_with("~~~")) {
      return {{number, "is a Markdown code fence; remove it, and keep only the YAML"}};
    }
    if (is_syntax_error && line.find('\t') < line.find_first_not_of(" \t")) {
      return {{number, "is indented with a tab; indent with spaces, not tabs"}};
    }
    for (const auto& [letters, remedy] : kLookalikes) {
      if (line.find(letters) != std::string::npos) return {{number, remedy}};
    }
  }
  return std::nullopt;
}

}  // namespace shardwise::detail
