#pragma once

#include <ATen/core/PhiloxRNGEngine.h>

#include <cstdint>

// A dropout mask in which each element's fate follows from a key and its place in the whole
// tensor. The CPU loop and the CUDA kernel share this file.
namespace shardwise::detail {

/// A part of a whole tensor, as rows and columns. Element (r, c) is at the place
/// `row_starts[r] + column_offsets[c]` of the whole.
struct MaskRequest {
  uint64_t key;
  uint64_t threshold;  // of 2^32: lower draws are dropped
  const int64_t* row_starts;
  const int64_t* column_offsets;
  int64_t rows;
  int64_t columns;
  bool* keep;
};

/// Fills the elements `first` to `last` of the mask. Philox gives four draws for each counter, so
/// neighbours share one evaluation.
C10_HOST_DEVICE inline void fill_mask(const MaskRequest& request, int64_t first, int64_t last) {
  int64_t row = first / request.columns;
  int64_t column = first % request.columns;
  int64_t counter = -1;
  uint32_t draws[4] = {};
  for (int64_t element = first; element < last; ++element) {
    const int64_t place = request.row_starts[row] + request.column_offsets[column];
    if (place / 4 != counter) {
      counter = place / 4;
      at::Philox4_32 engine(request.key, 0, counter);
      for (uint32_t& draw : draws) draw = engine();
    }
    request.keep[element] = draws[place % 4] >= request.threshold;
    if (++column == request.columns) {
      column = 0;
      ++row;
    }
  }
}

/// The whole mask, on the current device and stream. dropout_mask.cu defines it when LibTorch has
/// CUDA, and dropout_mask_absent.cpp when it does not.
void fill_mask_on_gpu(const MaskRequest& request);

}  // namespace shardwise::detail
