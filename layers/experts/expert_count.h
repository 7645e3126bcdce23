#pragma once

#include "util/require.h"

namespace shardwise::detail {

/// Each call exchanges a number for every expert.
constexpr int64_t kMaxExperts = 1 << 16;

inline void check_expert_count(int64_t count) {
  require(count >= 1 && count <= kMaxExperts, "there are ", count, " experts; give 1 to ",
          kMaxExperts);
}

}  // namespace shardwise::detail
