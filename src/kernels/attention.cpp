#include "kernels/attention.h"

#include <algorithm>

namespace shardwise::detail {
namespace {

/// Up to this many queries, packing the keys and values would cost more than it saves.
constexpr int64_t kMaxUnpackedQueries = 16;
/// This many values stay in the L1 cache while each query meets them.
constexpr int64_t kValueRows = 32;

MatrixView rows_of(const float* data, int64_t stride) {
  return StridedRows{const_cast<float*>(data), stride}.matrix();
}

}  // namespace

void attend(const VectorKernels& kernels, const AttentionProblem& problem) {
  const int64_t width = problem.width;
  const int64_t rows = problem.tokens * problem.heads;
  const auto first_key_of = [&](int64_t token) {
    return std::max<int64_t>(0, problem.position + token + 1 - problem.window);
  };
  const int64_t first_key = first_key_of(0);
  const int64_t keys = problem.position + problem.tokens - first_key;
  const int64_t stride = keys / 32 * 32 + 48;  // an odd number of cache lines
  thread_local std::vector<float> memory;      // the matmul kernels use `scratch_floats`
  if (const int64_t needed = rows * (1 + width + stride); std::ssize(memory) < needed) {
    memory = std::vector<float>(needed + needed / 2);
  }
  float* const scores = memory.data();
  float* const vectors = scores + rows * stride;  // the queries, and later the results
  float* const sums = vectors + rows * width;

  for (int64_t token = 0; token < problem.tokens; ++token) {
    const float* const queries = problem.queries + token * problem.query_stride;
    std::transform(queries, queries + problem.heads * width,
                   vectors + token * problem.heads * width,
                   [scale = problem.scale](float x) { return x * scale; });
  }
  const bool packs = rows > kMaxUnpackedQueries;
  const MatrixView key_columns = rows_of(problem.keys + first_key * width, width).transposed();
  (packs ? kernels.matmul_packed : kernels.matmul_few_rows)(
      {rows, keys, width, rows_of(vectors, width), key_columns, rows_of(scores, stride), {}});

  for (int64_t row = 0; row < rows; ++row) {
    float* const line = scores + row * stride;
    const int64_t begin = first_key_of(row / problem.heads) - first_key;
    const int64_t end = problem.position + row / problem.heads + 1 - first_key;
    std::fill(line, line + begin, 0);
    float greatest = line[begin];
    sums[row] = kernels.exponentiate(line + begin, end - begin, greatest);
    std::fill(line + end, line + keys, 0);
  }

  const float* const values = problem.values + first_key * width;
  if (packs) {
    kernels.matmul_packed({rows,
                           width,
                           keys,
                           rows_of(scores, stride),
                           rows_of(values, width),
                           rows_of(vectors, width),
                           {}});
  } else {
    std::fill_n(vectors, rows * width, 0);
    for (int64_t key = 0; key < keys; key += kValueRows) {
      for (int64_t row = 0; row < rows; ++row) {
        kernels.add_weighted_rows(scores + row * stride + key, values + key * width,
                                  std::min(kValueRows, keys - key), width, vectors + row * width);
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    std::transform(
        vectors + row * width, vectors + (row + 1) * width,
        problem.out + row / problem.heads * problem.out_stride + row % problem.heads * width,
        [share = 1 / sums[row]](float x) { return x * share; });
  }
}

}  // namespace shardwise::detail
