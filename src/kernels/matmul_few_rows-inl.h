// The matmul for a few rows of `a` and a column-major `b`, which is how a Linear's weight lies in
// memory. Its speed is that at which `b` arrives, so `b` is read once, in place, by dot products.
//
// The columns that are multiplied together are far apart: one from each of several bands. The
// processor then sees a few long streams, and need not start prefetching again at each column.

#if defined(SHARDWISE_KERNELS_MATMUL_FEW_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_MATMUL_FEW_ROWS_INL_H
#undef SHARDWISE_KERNELS_MATMUL_FEW_ROWS_INL_H
#else
#define SHARDWISE_KERNELS_MATMUL_FEW_ROWS_INL_H
#endif

#include <array>
#include <utility>

#include "kernels/matmul_output-inl.h"
#include "kernels/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::detail::HWY_NAMESPACE {

/// The sums of this many columns and rows fit the registers.
constexpr int kMinBands = kRegisters == 32 ? 4 : 3;
constexpr int kMaxDotRows = kRegisters == 32 ? 6 : 4;
constexpr int kMaxBands = 8;
/// This bounds the scratch memory.
constexpr int64_t kMaxDotColumns = 1536;

/// The floats that one row of `a` takes as factors, padded with zeros to whole vectors.
template <int kValues>
constexpr int64_t factor_stride(int64_t depth) {
  return round_up(depth, kLanes * kValues) / kValues;
}

/// Sets `sums[row * kMaxDotColumns + index[band]]` to the dot product of a row of `a` with the
/// column `index[band]` of `b`.
template <int kRows, int kBands, int kValues, typename T>
HWY_NOINLINE void dot_products(const float* a, const MatrixView& b, int64_t depth,
                               const int64_t* index, float* sums) {
  const Floats d;
  constexpr int kStep = kLanes * kValues;
  const int64_t a_stride = factor_stride<kValues>(depth);
  const T* columns[kBands];
  Vector totals[kRows][kBands];
  HWY_UNROLL(8)
  for (int band = 0; band < kBands; ++band) {
    columns[band] = reinterpret_cast<const T*>(b.data) + index[band] * b.column_stride;
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) totals[row][band] = hn::Zero(d);
  }
  const auto step = [&](int64_t k, int64_t count) HWY_ATTR {
    Vector weights[kBands];
    HWY_UNROLL(8)
    for (int band = 0; band < kBands; ++band) {
      weights[band] = load_factors<kValues>(d, columns[band] + k, count);
    }
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      const Vector values = hn::Load(d, a + row * a_stride + static_cast<size_t>(k) / kValues);
      HWY_UNROLL(8)
      for (int band = 0; band < kBands; ++band) {
        totals[row][band] = multiply_add<kValues>(values, weights[band], totals[row][band]);
      }
    }
  };
  constexpr int kLine = 64 / sizeof(T);
  constexpr int64_t kPrefetchLines = kBands == kMaxBands ? 6 : 16;
  int64_t k = 0;
  for (; k + kLine <= depth; k += kLine) {
    HWY_UNROLL(8)
    for (const T* column : columns) hwy::Prefetch(column + k + kPrefetchLines * kLine);
    HWY_UNROLL(4)
    for (int i = 0; i < kLine; i += kStep) step(k + i, kStep);
  }
  if (k < depth) {
    HWY_UNROLL(8)
    for (const T* column : columns) hwy::Prefetch(column + k + kPrefetchLines * kLine);
  }
  for (; k + kStep <= depth; k += kStep) step(k, kStep);
  if (k < depth) step(k, depth - k);
  HWY_UNROLL(6)
  for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(8)
    for (int band = 0; band < kBands; ++band) {
      sums[row * kMaxDotColumns + index[band]] = hn::ReduceSum(d, totals[row][band]);
    }
  }
}

/// The dot products of `rows` rows of `a` with the first `width` columns of `b`.
template <int kBands, int kValues, typename T, int... kIndex>
void multiply_bands(const float* a, int64_t rows, const MatrixView& b, int64_t width, int64_t depth,
                    float* sums, std::integer_sequence<int, kIndex...>) {
  static constexpr std::array kKernels{dot_products<kIndex + 1, kBands, kValues, T>...};
  const int64_t groups = (rows + std::ssize(kKernels) - 1) / std::ssize(kKernels);
  const int64_t group_rows = (rows + groups - 1) / groups;
  const int64_t band_width = (width + kBands - 1) / kBands;
  for (int64_t column = 0; column < band_width; ++column) {
    int64_t index[kBands];  // a band that has run out repeats the last column
    for (int band = 0; band < kBands; ++band) {
      index[band] = std::min(band * band_width + column, width - 1);
    }
    for (int64_t row = 0; row < rows; row += group_rows) {
      kKernels[std::min(group_rows, rows - row) - 1](a + row * factor_stride<kValues>(depth), b,
                                                     depth, index, sums + row * kMaxDotColumns);
    }
  }
}

template <int kValues, typename T>
void multiply_columns(const float* a, int64_t rows, const MatrixView& b, int64_t width,
                      int64_t depth, float* sums) {
  // int8 arrives so fast that one row would wait for each multiply-add, without more sums to do.
  if constexpr (std::is_same_v<T, int8_t>) {
    if (rows == 1) {
      return multiply_bands<kMaxBands, 1, T>(a, rows, b, width, depth, sums,
                                             std::make_integer_sequence<int, 1>());
    }
  }
  multiply_bands<kMinBands, kValues, T>(a, rows, b, width, depth, sums,
                                        std::make_integer_sequence<int, kMaxDotRows>());
}

template <int kValues, typename T>
void copy_factors(const MatmulProblem& problem, float* to) {
  const int64_t stride = factor_stride<kValues>(problem.k);
  for (int64_t row = 0; row < problem.m; ++row, to += stride) {
    const T* const values = element_at<T>(problem.a, row, 0);
    for (int64_t lane = 0; lane < stride; lane += kLanes) {
      const int64_t k = lane * kValues;
      store(load_factors<kValues>(Floats(), values + k, problem.k - k), to + lane);
    }
  }
}

inline void matmul_few_rows(const MatmulProblem& problem) {
  if (problem.m == 0) return;
  const int64_t a_floats = problem.m * factor_stride<1>(problem.k);
  float* const a = scratch_floats(a_floats + problem.m * kMaxDotColumns);
  float* const sums = a + a_floats;
  auto* multiply = multiply_columns<1, float>;
  if (takes_pairs(problem)) {
    copy_factors<kPairValues, hwy::bfloat16_t>(problem, a);
    multiply = multiply_columns<kPairValues, hwy::bfloat16_t>;
  } else {
    with_type(problem.a.element,
              [&](auto type) HWY_ATTR { copy_factors<1, decltype(type)>(problem, a); });
    with_weight_type(problem.b.element,
                     [&](auto type) HWY_ATTR { multiply = multiply_columns<1, decltype(type)>; });
  }
  for (int64_t first = 0; first < problem.n; first += kMaxDotColumns) {
    const int64_t width = std::min(kMaxDotColumns, problem.n - first);
    for (int64_t i = 0; i < width && problem.scales != nullptr; i += 16) {
      __builtin_prefetch(problem.scales + first + i, 0, 2);
    }
    // An empty matrix may have no memory, and then no column has an address.
    const MatrixView columns = problem.k > 0 ? problem.b.from(0, first) : MatrixView();
    multiply(a, problem.m, columns, width, problem.k, sums);
    with_type(problem.c.element, [&](auto type) HWY_ATTR {
      using Out = decltype(type);
      for (int64_t row = 0; row < problem.m; ++row) {
        float* const values = sums + row * kMaxDotColumns;
        scale_sums(problem, first, width, values);
        add_initial_values<Out>(problem, row, first, width, values);
        store_sums(values, nullptr, width, element_at<Out>(problem.c, row, first));
      }
    });
  }
}

}  // namespace shardwise::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
