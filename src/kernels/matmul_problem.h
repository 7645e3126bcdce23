#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/element.h"

namespace shardwise::detail {

/// A matrix of `Float`, `BFloat16`, `Half` or `Int8` in memory. The strides count elements.
struct MatrixView {
  std::byte* data = nullptr;
  Element element = Element::Float;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  int64_t byte_offset(int64_t row, int64_t column) const {
    const int bytes = element == Element::Float ? 4 : element == Element::Int8 ? 1 : 2;
    return (row * row_stride + column * column_stride) * bytes;
  }
  /// The part that starts at this element. An absent matrix stays absent.
  MatrixView from(int64_t row, int64_t column) const {
    return {data == nullptr ? nullptr : data + byte_offset(row, column), element, row_stride,
            column_stride};
  }
  MatrixView transposed() const { return {data, element, column_stride, row_stride}; }
};

/// Rows of floats, `stride` apart.
struct StridedRows {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  /// From that row on.
  MatrixView matrix(int64_t row = 0) const {
    return {reinterpret_cast<std::byte*>((*this)[row]), Element::Float, stride, 1};
  }
};

/// `c = a b + bias`, or `c += a b + bias`, summed in float32 and rounded once.
///
/// Each matrix has a dtype of its own, and only `b` may be int8. One stride of `a`, and one of `b`,
/// must be 1, and so must the column stride of `c`. `bias` may be absent. It is one row or one
/// column, repeated with a stride of 0.
struct MatmulProblem {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  MatrixView a;  // [m, k]
  MatrixView b;  // [k, n]
  MatrixView c;  // [m, n]
  MatrixView bias;
  bool accumulate = false;
  /// If not null, a factor for each column of `b`.
  const float* scales = nullptr;

  MatmulProblem rows(int64_t first, int64_t count) const {
    return {count,      n,     k, a.from(first, 0), b, c.from(first, 0), bias.from(first, 0),
            accumulate, scales};
  }
  MatmulProblem columns(int64_t first, int64_t count) const {
    return {m,
            count,
            k,
            a,
            b.from(0, first),
            c.from(0, first),
            bias.from(0, first),
            accumulate,
            scales == nullptr ? nullptr : scales + first};
  }
  /// The same product for a column-major `c`. It needs a `b` of floats, without `scales`.
  MatmulProblem transposed() const {
    return {n, m, k, b.transposed(), a.transposed(), c.transposed(), bias.transposed(), accumulate};
  }
};

/// Runs on the calling thread. The order in which an element of `c` is summed depends only on `k`,
/// so a problem may be cut into rows or columns anywhere without changing a bit.
using MatmulKernel = void (*)(const MatmulProblem&);

/// Cuts at multiples of these leave no tile partly filled.
constexpr int64_t kMatmulRowStep = 8;
constexpr int64_t kMatmulColumnStep = 48;

}  // namespace shardwise::detail
