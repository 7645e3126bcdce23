// The small steps of a decoder, each on one row of float32.

#if defined(SHARDWISE_KERNELS_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ROWS_INL_H
#undef SHARDWISE_KERNELS_ROWS_INL_H
#else
#define SHARDWISE_KERNELS_ROWS_INL_H
#endif

#include <cmath>

#include "kernels/gelu-inl.h"
#include "kernels/vector_kernels.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::detail::HWY_NAMESPACE {

/// Calls `step(first, count)` for each vector. `count` is a constant for all but the last.
template <typename Step>
HWY_INLINE void for_each_vector(int64_t total, const Step& step) {
  int64_t i = 0;
  for (; i + kLanes <= total; i += kLanes) step(i, std::integral_constant<int64_t, kLanes>());
  if (i < total) step(i, total - i);
}

inline void normalize(const RowNorm& norm, const float* x, float* out) {
  const Floats d;
  const auto width = static_cast<float>(norm.width);
  Vector sums = hn::Zero(d);
  if (norm.centers) {
    for_each_vector(norm.width, [&](int64_t i, auto count)
                                    HWY_ATTR { sums = hn::Add(sums, load(d, x + i, count)); });
  }
  const Vector mean = hn::Set(d, hn::ReduceSum(d, sums) / width);
  Vector squares = hn::Zero(d);
  for_each_vector(norm.width, [&](int64_t i, auto count) HWY_ATTR {
    const Vector centered =
        hn::IfThenElseZero(hn::FirstN(d, count), hn::Sub(load(d, x + i, count), mean));
    squares = hn::MulAdd(centered, centered, squares);
  });
  const Vector scale = hn::Set(d, 1 / std::sqrt(hn::ReduceSum(d, squares) / width + norm.epsilon));
  const Vector offset = hn::Set(d, norm.weight_offset);
  with_type(norm.element, [&](auto type) HWY_ATTR {
    const auto* weight = static_cast<const decltype(type)*>(norm.weight);
    const auto* bias = static_cast<const decltype(type)*>(norm.bias);
    for_each_vector(norm.width, [&](int64_t i, auto count) HWY_ATTR {
      const Vector unit = hn::Mul(hn::Sub(load(d, x + i, count), mean), scale);
      store(hn::MulAdd(unit, hn::Add(load(d, weight + i, count), offset),
                       bias == nullptr ? hn::Zero(d) : load(d, bias + i, count)),
            out + i, count);
    });
  });
}

/// `exp(x)` for an `x` of at most 0, as softmax and the sigmoid need. NaN stays NaN.
HWY_INLINE Vector decaying_exp(Vector x) {
  const Floats d;
  const auto is_inside = hn::Gt(x, hn::Set(d, -80));
  const Vector outside = hn::IfThenElseZero(hn::IsNaN(x), x);
  return hn::IfThenElse(is_inside, hn::Exp(d, hn::IfThenElseZero(is_inside, x)), outside);
}

HWY_INLINE Vector silu_of(Vector x) {
  const Floats d;
  const Vector one = hn::Set(d, 1);
  const Vector exponential = decaying_exp(hn::Neg(hn::Abs(x)));
  const Vector numerator = hn::IfThenElse(hn::Lt(x, hn::Zero(d)), exponential, one);
  return hn::Div(hn::Mul(x, numerator), hn::Add(one, exponential));
}

inline void activate(RowActivation kind, const float* x, const float* factors, float* out,
                     int64_t total) {
  const Floats d;
  for_each_vector(total, [&](int64_t i, auto count) HWY_ATTR {
    const Vector in = load(d, x + i, count);
    const Vector values = kind == RowActivation::Silu ? silu_of(in)
                          : kind == RowActivation::GeluTanh
                              ? gelu_of<false>(in)
                              : hn::IfThenZeroElse(hn::Lt(in, hn::Zero(d)), in);
    store(factors == nullptr ? values : hn::Mul(values, load(d, factors + i, count)), out + i,
          count);
  });
}

inline float exponentiate(float* scores, int64_t total, float& greatest_so_far) {
  const Floats d;
  Vector greatest = hn::Set(d, greatest_so_far);
  for_each_vector(total, [&](int64_t i, auto count) HWY_ATTR {
    greatest = hn::IfThenElse(hn::FirstN(d, count), hn::Max(greatest, load(d, scores + i, count)),
                              greatest);
  });
  greatest = hn::MaxOfLanes(d, greatest);
  greatest_so_far = hn::GetLane(greatest);
  Vector sums = hn::Zero(d);
  for_each_vector(total, [&](int64_t i, auto count) HWY_ATTR {
    const Vector values = hn::IfThenElseZero(
        hn::FirstN(d, count), decaying_exp(hn::Sub(load(d, scores + i, count), greatest)));
    sums = hn::Add(sums, values);
    store(values, scores + i, count);
  });
  return hn::ReduceSum(d, sums);
}

inline void softmax_backward(float* scores, float* gradients, const float* logsumexps,
                             const float* means, int64_t total) {
  const Floats d;
  for_each_vector(total, [&](int64_t i, auto count) HWY_ATTR {
    const Vector weights =
        decaying_exp(hn::Sub(load(d, scores + i, count), load(d, logsumexps + i, count)));
    store(weights, scores + i, count);
    store(hn::Mul(weights, hn::Sub(load(d, gradients + i, count), load(d, means + i, count))),
          gradients + i, count);
  });
}

inline void add_weighted_rows(const float* weights, const float* rows, int64_t row_count,
                              int64_t width, float* sums) {
  const Floats d;
  constexpr int kVectors = 4;
  int64_t first = 0;
  for (; first + kVectors * kLanes <= width; first += kVectors * kLanes) {
    Vector totals[kVectors];
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) totals[v] = load(d, sums + first + v * kLanes);
    for (int64_t row = 0; row < row_count; ++row) {
      const Vector weight = hn::Set(d, weights[row]);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        totals[v] = hn::MulAdd(weight, load(d, rows + row * width + first + v * kLanes), totals[v]);
      }
    }
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) store(totals[v], sums + first + v * kLanes);
  }
  for_each_vector(width - first, [&](int64_t i, auto count) HWY_ATTR {
    Vector total = load(d, sums + first + i, count);
    for (int64_t row = 0; row < row_count; ++row) {
      total = hn::MulAdd(hn::Set(d, weights[row]), load(d, rows + row * width + first + i, count),
                         total);
    }
    store(total, sums + first + i, count);
  });
}

}  // namespace shardwise::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
