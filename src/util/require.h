#pragma once

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {

/// Thrown by `require`. A caller that knows the operation and the group catches it, and adds their
/// names to the message.
struct InvalidArgument : Error {
  using Error::Error;
};

template <typename... Parts>
void require(bool condition, const Parts&... problem) {
  if (!condition) [[unlikely]] {
    throw InvalidArgument(concat(problem...));
  }
}

}  // namespace shardwise::detail
