#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string_view>

#include "shardwise/errors.h"

namespace shardwise::detail {

using Json = nlohmann::json;

/// Parses a JSON object. Throws `CheckpointError` if it is invalid, is nested over 16 levels deep
/// or repeats a top-level key.
inline Json parse_object(std::string_view text) {
  constexpr int kMaxDepth = 16;
  std::set<std::string> names;
  const auto check_event = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > kMaxDepth) throw CheckpointError("its JSON is nested too deeply");
    if (event == Json::parse_event_t::key && depth == 1 && !names.insert(value).second) {
      throw CheckpointError("it lists " + value.dump() + " twice");
    }
    return true;
  };
  Json json = Json::parse(text, check_event, /*allow_exceptions=*/false);
  if (!json.is_object()) throw CheckpointError("it has no valid JSON object where one belongs");
  return json;
}

/// Throws `CheckpointError` if a name in it is not UTF-8.
inline std::string json_text(const Json& json, int indent = -1) try {
  return json.dump(indent);
} catch (const Json::type_error&) {
  throw CheckpointError("the name of a tensor or a value is not UTF-8 text; rename it");
}

}  // namespace shardwise::detail
