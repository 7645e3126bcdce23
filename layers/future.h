#pragma once

#include <functional>

#include "shardwise/parallel/pending.h"

namespace shardwise::detail {

/// The result of a collective that may still be running. Calling it waits for the result.
using Future = std::function<at::Tensor()>;

inline Future ready(at::Tensor result) {
  return [result = std::move(result)] { return result; };
}

inline Future when_done(Pending<> pending) {
  return [pending = std::move(pending)] { return pending.wait(); };
}

}  // namespace shardwise::detail
