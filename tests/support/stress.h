#pragma once

#include <cstdlib>

/// `full` under ./run stress, and `brief` in the ordinary suite.
inline int stress_count(int brief, int full) {
  return std::getenv("SHARDWISE_STRESS") != nullptr ? full : brief;
}
