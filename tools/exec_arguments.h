#pragma once

#include <string>
#include <vector>

namespace shardwise::tools {

/// A null-terminated array of C strings, as `exec` takes. `texts` must outlive the result.
inline std::vector<char*> pointers_to(const std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  pointers.reserve(texts.size() + 1);
  for (const std::string& text : texts) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace shardwise::tools
