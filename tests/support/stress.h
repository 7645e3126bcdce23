#pragma once

#include <cstdlib>

/// Whether ./run stress started the tests, and not the ordinary suite.
inline bool is_stress_run() { return std::getenv("SHARDWISE_STRESS") != nullptr; }

/// `full` under ./run stress, and `brief` in the ordinary suite.
inline int stress_count(int brief, int full) { return is_stress_run() ? full : brief; }
