#pragma once

#include <ATen/core/PhiloxRNGEngine.h>

#include <cstdint>

// A dropout mask in which each element depends only on a seed and on its index in the unsharded
// tensor. The CPU loop and the CUDA kernel share this file.
namespace shardwise::detail {

/// A shard, viewed as a matrix. Its element (r, c) has the flat index
/// `row_starts[r] + column_offsets[c]` in the unsharded tensor.
struct MaskParams {
  uint64_t seed;
  uint64_t threshold;  // p * 2^32; an element whose draw is lower is dropped
  const int64_t* row_starts;
  const int64_t* column_offsets;
  int64_t rows;
  int64_t columns;
  bool* keep;
};

/// Fills the elements `first` to `last` of the mask. Philox gives four draws for each counter, so
/// neighbours share one evaluation.
C10_HOST_DEVICE inline void fill_mask(const MaskParams& params, int64_t first, int64_t last) {
  int64_t row = first / params.columns;
  int64_t column = first % params.columns;
  int64_t counter = -1;
  uint32_t draws[4] = {};
  for (int64_t element = first; element < last; ++element) {
    const int64_t index = params.row_starts[row] + params.column_offsets[column];
    if (index / 4 != counter) {
      counter = index / 4;
      at::Philox4_32 engine(params.seed, 0, counter);
      for (uint32_t& draw : draws) draw = engine();
    }
    params.keep[element] = draws[index % 4] >= params.threshold;
    if (++column == params.columns) {
      column = 0;
      ++row;
    }
  }
}

/// The whole mask, on the current device and stream. dropout_mask.cu defines it when LibTorch has
/// CUDA, and dropout_mask_absent.cpp when it does not.
void fill_mask_on_gpu(const MaskParams& params);

}  // namespace shardwise::detail
