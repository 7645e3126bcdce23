#pragma once

#include <vector>

#include "kernels/matmul_problem.h"

namespace shardwise::detail {

/// LayerNorm if it `centers`, and otherwise RMSNorm. `bias` may be null.
struct RowNorm {
  int64_t width;
  Element element;  // of `weight` and `bias`
  const void* weight;
  const void* bias;
  float epsilon;
  float weight_offset;
  bool centers;
};

enum class RowActivation { Silu, GeluTanh, Relu };

/// The kernels that are written with Highway, compiled for one instruction set.
struct VectorKernels {
  const char* name;
  /// Whether its products take bfloat16 in pairs, without widening them first.
  bool multiplies_pairs = false;
  MatmulKernel matmul_packed = nullptr;
  /// It needs a row-major `a` and a column-major `b`.
  MatmulKernel matmul_few_rows = nullptr;
  /// Writes GELU of `count` values or, if `upstream` is not null, the gradient of those values.
  void (*gelu_tanh)(Element, const void* input, const void* upstream, void* output,
                    int64_t count) = nullptr;

  // The rest work on rows of float32. An output may be the same memory as an input.

  void (*normalize)(const RowNorm&, const float* x, float* out) = nullptr;
  /// Each value is then multiplied by its factor, unless `factors` is null.
  void (*activate)(RowActivation, const float* x, const float* factors, float* out,
                   int64_t count) = nullptr;
  /// Raises `greatest` to the greatest of the scores, replaces each by `exp(score - greatest)`, and
  /// returns the sum of those.
  float (*exponentiate)(float* scores, int64_t count, float& greatest) = nullptr;
  /// Replaces each score by its weight, `exp(score - logsumexp)`, and each weight's gradient by its
  /// score's, `weight * (gradient - mean)`.
  void (*softmax_backward)(float* scores, float* gradients, const float* logsumexps,
                           const float* means, int64_t count) = nullptr;
  /// Adds `count` adjacent rows to `sums`, each times its weight.
  void (*add_weighted_rows)(const float* weights, const float* rows, int64_t count, int64_t width,
                            float* sums) = nullptr;
};

/// The sets that this processor can run, fastest first. A build without Highway has none.
const std::vector<VectorKernels>& vector_kernels();

}  // namespace shardwise::detail
