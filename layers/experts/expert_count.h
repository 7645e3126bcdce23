#pragma once

#include <cstdint>

namespace shardwise::detail {

/// Each call exchanges a number for every expert.
constexpr int64_t kMaxExperts = 1 << 16;

}  // namespace shardwise::detail
