#pragma once

#include "kernels/vector_kernels.h"

// Attention for training, in float32, as in Dao's "FlashAttention-2": the scores exist only a tile
// at a time, and backward computes them again from each query's logsumexp.
namespace shardwise::detail {

/// A problem is fastest with about this many queries.
constexpr int64_t kFlashQueries = 240;

/// Consecutive queries of one head. Each of them must see a key.
struct FlashProblem {
  int64_t queries;
  int64_t position;   // of the first query
  int64_t first_key;  // this and `keys` cover what any of the queries sees
  int64_t keys;
  bool causal;
  int64_t window;  // of causal attention: the most keys that a query sees, its own included
  int64_t width;
  int64_t value_width;
  float scale;
  StridedRows q, out;  // from the first query on
  StridedRows k, v;    // from position 0 on
  float* logsumexp;
};

/// Each is laid out like the tensor whose gradient it is.
struct FlashGradients {
  StridedRows out, q, k, v;
};

// Both run on the calling thread.

/// Writes `out` and `logsumexp`.
void flash_forward(const VectorKernels& kernels, const FlashProblem& problem);
/// Reads those and `gradients.out`, and adds to the other gradients.
void flash_backward(const VectorKernels& kernels, const FlashProblem& problem,
                    const FlashGradients& gradients);

}  // namespace shardwise::detail
