#include "kernels/flash_attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

namespace shardwise::detail {
namespace {

/// The keys of one tile, whose scores stay in the L2 cache.
constexpr int64_t kTileKeys = 240;

/// Cuts matrices from memory that the thread keeps. The matmul kernels use `scratch_floats`.
template <size_t kCount>
std::array<StridedRows, kCount> thread_matrices(
    const std::array<std::pair<int64_t, int64_t>, kCount>& shapes) {
  const auto padded = [](int64_t width) { return (width + 15) / 16 * 16; };
  int64_t needed = 16;
  for (const auto& [rows, width] : shapes) needed += rows * padded(width);
  thread_local std::vector<float> memory;
  if (std::ssize(memory) < needed) memory.resize(needed);
  float* next = memory.data() + (16 - reinterpret_cast<uintptr_t>(memory.data()) / 4 % 16) % 16;
  std::array<StridedRows, kCount> matrices{};
  for (size_t i = 0; i < kCount; ++i) {
    matrices[i] = {next, padded(shapes[i].second)};
    next = matrices[i][shapes[i].first];
  }
  return matrices;
}

void scale_queries(const FlashProblem& x, StridedRows scaled) {
  for (int64_t row = 0; row < x.queries; ++row) {
    std::transform(x.q[row], x.q[row] + x.width, scaled[row],
                   [scale = x.scale](float value) { return value * scale; });
  }
}

/// Sets all but the part from `begin` to `end` of a row to zero. Returns that part's start and
/// length.
std::pair<int64_t, int64_t> zero_outside(float* row, int64_t length, int64_t begin, int64_t end) {
  begin = std::clamp<int64_t>(begin, 0, length);
  end = std::clamp(end, begin, length);
  std::fill(row, row + begin, 0);
  std::fill(row + end, row + length, 0);
  return {begin, end - begin};
}

/// A tile's keys, and the queries that see any of them.
struct FlashTile {
  FlashTile(const FlashProblem& x, int64_t key)
      : keys(std::min(kTileKeys, x.first_key + x.keys - key)),
        first(x.causal ? std::max<int64_t>(0, key - x.position) : 0),
        queries(
            (x.causal ? std::min(x.queries, key + keys - 1 + x.window - x.position) : x.queries) -
            first) {}

  int64_t keys, first, queries;
};

}  // namespace

// The sums of a row are kept relative to its greatest score so far, and rescaled when that rises.
void flash_forward(const VectorKernels& kernels, const FlashProblem& x) {
  const auto [scaled, scores, totals] =
      thread_matrices<3>({{{x.queries, x.width}, {x.queries, kTileKeys}, {2, x.queries}}});
  float *const greatest = totals[0], *const sums = totals[1];
  scale_queries(x, scaled);
  std::fill_n(greatest, x.queries, std::numeric_limits<float>::lowest());
  std::fill_n(sums, x.queries, 0);
  for (int64_t row = 0; row < x.queries; ++row) std::fill_n(x.out[row], x.value_width, 0);
  const auto multiply_output = [&x](int64_t row, float factor) {
    std::for_each(x.out[row], x.out[row] + x.value_width, [=](float& value) { value *= factor; });
  };

  for (int64_t key = x.first_key; key < x.first_key + x.keys; key += kTileKeys) {
    const auto [keys, first, queries] = FlashTile(x, key);
    kernels.matmul_packed({queries,
                           keys,
                           x.width,
                           scaled.matrix(first),
                           x.k.matrix(key).transposed(),
                           scores.matrix(first),
                           {}});
    for (int64_t row = first; row < first + queries; ++row) {
      const int64_t end = x.causal ? x.position + row + 1 - key : keys;
      const auto [begin, count] =
          zero_outside(scores[row], keys, x.causal ? end - x.window : 0, end);
      const float earlier = greatest[row];
      const float sum = kernels.exponentiate(scores[row] + begin, count, greatest[row]);
      if (greatest[row] != earlier) {
        const float factor = std::exp(earlier - greatest[row]);
        sums[row] *= factor;
        multiply_output(row, factor);
      }
      sums[row] += sum;
    }
    kernels.matmul_packed({queries,
                           x.value_width,
                           keys,
                           scores.matrix(first),
                           x.v.matrix(key),
                           x.out.matrix(first),
                           {},
                           /*accumulate=*/true});
  }
  for (int64_t row = 0; row < x.queries; ++row) {
    multiply_output(row, 1 / sums[row]);
    x.logsumexp[row] = greatest[row] + std::log(sums[row]);
  }
}

// A tile has a row for each key here, so only the product for the queries' gradient reads it
// transposed.
void flash_backward(const VectorKernels& kernels, const FlashProblem& x, const FlashGradients& to) {
  const auto [scaled, scaled_grad, weights, score_grads, means] =
      thread_matrices<5>({{{x.queries, x.width},
                           {x.queries, x.width},
                           {kTileKeys, x.queries},
                           {kTileKeys, x.queries},
                           {1, x.queries}}});
  scale_queries(x, scaled);
  for (int64_t row = 0; row < x.queries; ++row) {
    std::fill_n(scaled_grad[row], x.width, 0);
    means[0][row] =
        std::transform_reduce(x.out[row], x.out[row] + x.value_width, to.out[row], 0.0F);
  }
  const auto multiply = [&](int64_t m, int64_t n, int64_t k, MatrixView a, MatrixView b,
                            MatrixView c, bool accumulate) {
    kernels.matmul_packed({m, n, k, a, b, c, {}, accumulate});
  };

  for (int64_t key = x.first_key; key < x.first_key + x.keys; key += kTileKeys) {
    const auto [keys, first, queries] = FlashTile(x, key);
    const MatrixView q = scaled.matrix(first), out_grad = to.out.matrix(first);
    multiply(keys, queries, x.width, x.k.matrix(key), q.transposed(), weights.matrix(), false);
    multiply(keys, queries, x.value_width, x.v.matrix(key), out_grad.transposed(),
             score_grads.matrix(), false);
    for (int64_t row = 0; row < keys; ++row) {
      const int64_t start = x.causal ? key + row - x.position - first : 0;
      const int64_t end = x.causal ? start + x.window : queries;
      zero_outside(weights[row], queries, start, end);
      const auto [begin, count] = zero_outside(score_grads[row], queries, start, end);
      kernels.softmax_backward(weights[row] + begin, score_grads[row] + begin,
                               x.logsumexp + first + begin, means[0] + first + begin, count);
    }
    multiply(keys, x.value_width, queries, weights.matrix(), out_grad, to.v.matrix(key), true);
    multiply(keys, x.width, queries, score_grads.matrix(), q, to.k.matrix(key), true);
    multiply(queries, x.width, keys, score_grads.matrix().transposed(), x.k.matrix(key),
             scaled_grad.matrix(first), true);
  }
  for (int64_t row = 0; row < x.queries; ++row) {
    for (int64_t i = 0; i < x.width; ++i) to.q[row][i] += scaled_grad[row][i] * x.scale;
  }
}

}  // namespace shardwise::detail
