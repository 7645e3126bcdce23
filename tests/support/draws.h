#pragma once

#include <numeric>
#include <random>

#include "support/ranks.h"

/// Seeded draws for a property test. All ranks draw the same.
class Draws {
 public:
  explicit Draws(uint64_t seed) : random_(seed) {}

  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % (most - least + 1));
  }
  bool coin() { return between(0, 1) == 1; }
  /// Any division of `length`, so that some parts are often empty.
  sw::Partition partition(int64_t length, int ranks) {
    if (between(0, 2) == 0) return sw::Partition::even(length, ranks);
    std::vector<int64_t> ends(ranks, length);
    for (int rank = 0; rank + 1 < ranks; ++rank) ends[rank] = between(0, length);
    std::ranges::sort(ends);
    std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
    return sw::Partition::from_sizes(ends);
  }

 private:
  std::mt19937_64 random_;
};
