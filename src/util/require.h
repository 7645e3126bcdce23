#pragma once

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {

/// A bad argument. Whoever knows the call and the group catches it and adds their names.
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
