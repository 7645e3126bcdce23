#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "shardwise/errors.h"

namespace shardwise::detail {

using Json = nlohmann::json;

/// Parses a JSON object, in linear time. Throws `CheckpointError` if it is invalid, is nested over
/// 16 levels deep, has over four million values or repeats a top-level key.
Json parse_object(std::string_view text);

/// Throws `CheckpointError` if a name in it is not UTF-8.
inline std::string json_text(const Json& json, int indent = -1) try {
  return json.dump(indent);
} catch (const Json::type_error&) {
  throw CheckpointError("the name of a tensor or a value is not UTF-8 text; rename it");
}

}  // namespace shardwise::detail
