#include "layers/channel_sums.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <numeric>

#include "layers/cpu_operator.h"
#include "util/threads.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

// ATen keeps a long sum accurate only along one run of dimensions. So a channel's values are summed
// within each sample first, and then over the samples.
Tensor sum_channels(const Tensor& x) {
  std::vector<int64_t> within_sample;
  for (int64_t dim = 2; dim < x.dim(); ++dim) within_sample.push_back(dim);
  return (within_sample.empty() ? x : x.sum(within_sample)).sum(0);
}

/// The values of one task. The tasks do not depend on the number of threads, so neither do the
/// sums.
constexpr int64_t kValuesInATask = int64_t{1} << 18;
constexpr int64_t kSumLanes = 8;

/// Adds a - `a_center` to `first`, and that times b - `b_center` to `second`, element by element.
void add_centered(const float* a, const float* b, const double* a_center, const double* b_center,
                  double* __restrict first, double* __restrict second, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const double value = a[i] - a_center[i];
    first[i] += value;
    second[i] += value * (b[i] - b_center[i]);
  }
}

/// `a` and `b` are contiguous `[outer, C, inner]`, and the centers `[2, C]`. Returns the `[2, C]`
/// sums that `add_centered` describes, in float64.
Tensor centered_sums_kernel(const Tensor& a, const Tensor& b, const Tensor& centers) {
  const int64_t channels = a.size(1), inner = a.size(2);
  const int64_t lines = inner == 1 ? a.size(0) : a.size(0) * channels;
  const int64_t length = inner == 1 ? channels : inner;
  const int64_t step = kValuesInATask / length + 1;
  const Tensor sums = at::zeros({(lines + step - 1) / step, 2, channels}, centers.options());
  const auto* center = centers.const_data_ptr<double>();
  const auto *a_values = a.const_data_ptr<float>(), *b_values = b.const_data_ptr<float>();
  auto* all_sums = sums.data_ptr<double>();
  run_on_threads(sums.size(0), [&](int64_t task) {
    double* sum = all_sums + task * 2 * channels;
    for (int64_t line = task * step; line < std::min(lines, (task + 1) * step); ++line) {
      const float *one = a_values + line * length, *other = b_values + line * length;
      if (inner == 1) {
        add_centered(one, other, center, center + channels, sum, sum + channels, channels);
        continue;
      }
      const int64_t channel = line % channels;
      std::array<double, kSumLanes> a_center{}, b_center{}, first{}, second{};
      a_center.fill(center[channel]);
      b_center.fill(center[channels + channel]);
      const auto add = [&](int64_t at, int64_t count) {
        add_centered(one + at, other + at, a_center.data(), b_center.data(), first.data(),
                     second.data(), count);
      };
      const int64_t rest = length % kSumLanes;
      for (int64_t at = 0; at < length - rest; at += kSumLanes) add(at, kSumLanes);
      add(length - rest, rest);
      sum[channel] += std::reduce(first.begin(), first.end());
      sum[channels + channel] += std::reduce(second.begin(), second.end());
    }
  });
  return sums.sum(0);
}

bool suits_centered_sums(const Tensor& x) {
  return x.scalar_type() == at::kFloat && suits_cpu_kernels(x) && x.numel() > 0;
}

Tensor centered_sums(const Tensor& a, const Tensor& b, const Tensor& centers) {
  static const auto sums = define_cpu_operator<centered_sums_kernel>(
      "channel_sums", "(Tensor a, Tensor b, Tensor centers) -> Tensor");
  const bool is_channels_last = b.stride(1) == 1;
  const auto in_three_dims = [&](const Tensor& x) {
    return is_channels_last ? x.movedim(1, -1).contiguous().view({-1, x.size(1), 1})
                            : x.contiguous().view({x.size(0), x.size(1), -1});
  };
  return sums.call(in_three_dims(a), in_three_dims(b), centers.to(at::kDouble).contiguous());
}

}  // namespace

Tensor per_channel(const Tensor& values, const Tensor& x) {
  std::vector<int64_t> shape(x.dim(), 1);
  shape[1] = x.size(1);
  const Tensor row = values.view(shape);
  shape[0] = x.size(0);
  return row.expand(shape);
}

std::pair<Tensor, Tensor> channel_moments(const Tensor& x) {
  const int64_t count = std::max<int64_t>(x.numel() / x.size(1), 1);
  if (!suits_centered_sums(x)) {
    const Tensor mean = sum_channels(x) / count;
    return {mean, sum_channels((x - per_channel(mean, x)).square())};
  }
  // In float64, any of the values is near enough to the mean for squares around it to be exact.
  const Tensor first = x.as_strided({x.size(1)}, {x.stride(1)});
  const auto sums = centered_sums(x, x, first.expand({2, -1})).unbind();
  return {(first + sums[0] / count).to(at::kFloat),
          (sums[1] - sums[0].square() / count).clamp_min_(0).to(at::kFloat)};
}

std::pair<Tensor, Tensor> weighted_channel_sums(const Tensor& weights, const Tensor& x,
                                                const Tensor& center) {
  if (!suits_centered_sums(weights) || !suits_centered_sums(x) || needs_grad(center)) {
    return {sum_channels(weights), sum_channels(weights * (x - per_channel(center, x)))};
  }
  const Tensor sums =
      centered_sums(weights, x, at::stack({at::zeros_like(center), center})).to(at::kFloat);
  return {sums[0], sums[1]};
}

}  // namespace shardwise::detail
