#include "schedule/balance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardwise::detail {
namespace {

struct Division {
  double score = INFINITY;
  int64_t last_start = 0;  // the first layer of its last stage
};

/// `[s][n]` is the division of the first n layers among s stages that has the lowest score.
/// `extend(score, cost)` is the score with one more stage of that cost.
template <typename Extend>
std::vector<std::vector<Division>> best_divisions(const std::vector<double>& costs, int stages,
                                                  Extend extend) {
  std::vector<double> before(costs.size() + 1);
  std::partial_sum(costs.begin(), costs.end(), before.begin() + 1);
  std::vector best(stages + 1, std::vector<Division>(before.size()));
  best[0][0].score = 0;
  for (int count = 1; count <= stages; ++count) {
    for (int64_t end = count; end < std::ssize(before); ++end) {
      // A tie goes to the earliest start, since earlier stages hold more activations.
      for (int64_t start = count - 1; start < end; ++start) {
        const double score = extend(best[count - 1][start].score, before[end] - before[start]);
        if (score < best[count][end].score) best[count][end] = {score, start};
      }
    }
  }
  return best;
}

}  // namespace

std::vector<int64_t> balance_layers(const std::vector<double>& costs, int stages) {
  const auto costliest = [](double score, double cost) { return std::max(score, cost); };
  const double limit = best_divisions(costs, stages, costliest).back().back().score;
  const auto best = best_divisions(costs, stages, [&](double squares, double cost) {
    return cost > limit ? INFINITY : squares + (limit > 0 ? std::pow(cost / limit, 2) : 0);
  });
  std::vector<int64_t> counts(stages);
  int64_t end = std::ssize(costs);
  for (int count = stages; count > 0; --count) {
    counts[count - 1] = end - best[count][end].last_start;
    end = best[count][end].last_start;
  }
  return counts;
}

}  // namespace shardwise::detail
