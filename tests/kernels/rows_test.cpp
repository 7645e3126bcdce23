// The kernels of generation against float64. This file needs no LibTorch, so it also runs on an
// emulated Arm processor.

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>

#include "kernels/attention.h"
#include "kernels/flash_attention.h"

namespace {

using namespace shardwise::detail;

std::vector<float> normal_values(int64_t count, uint64_t seed, float deviation = 1) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

TEST(RowKernels, NormsOfEveryWidthFollowTheFormula) {
  for (const VectorKernels& set : vector_kernels()) {
    for (int width = 2; width < 70; ++width) {
      const auto x = normal_values(width, 1), weight = normal_values(width, 2),
                 bias = normal_values(width, 3);
      const bool centers = width % 2 == 0;
      const auto offset = static_cast<float>(width % 3 == 0);
      std::vector<float> out = x;
      set.normalize({width, Element::Float, weight.data(), centers ? bias.data() : nullptr, 0.01F,
                     offset, centers},
                    out.data(), out.data());
      const double mean = centers ? std::accumulate(x.begin(), x.end(), 0.0) / width : 0;
      double variance = 0.01;
      for (const float value : x) variance += (value - mean) * (value - mean) / width;
      for (int i = 0; i < width; ++i) {
        const double expected =
            (x[i] - mean) / std::sqrt(variance) * (weight[i] + offset) + (centers ? bias[i] : 0);
        ASSERT_NEAR(out[i], expected, 3e-6) << set.name << " at the width " << width;
      }
    }
  }
}

TEST(RowKernels, GatedActivationsFollowTheFormulaAndKeepNan) {
  for (const VectorKernels& set : vector_kernels()) {
    for (int count = 1; count < 40; ++count) {
      const auto x = normal_values(count, count, count % 2 == 0 ? 3 : 100);
      const auto factors = normal_values(count, 2);
      std::vector<float> silu(count), relu(count);
      set.activate(RowActivation::Silu, x.data(), factors.data(), silu.data(), count);
      set.activate(RowActivation::Relu, x.data(), nullptr, relu.data(), count);
      for (int i = 0; i < count; ++i) {
        const double expected = x[i] / (1 + std::exp(-static_cast<double>(x[i]))) * factors[i];
        ASSERT_NEAR(silu[i], expected, 1e-6 * std::abs(expected) + 1e-30) << set.name;
        ASSERT_EQ(relu[i], std::max(x[i], 0.0F)) << set.name;
      }
    }
    for (const auto kind : {RowActivation::Silu, RowActivation::GeluTanh, RowActivation::Relu}) {
      float value = NAN;
      set.activate(kind, &value, nullptr, &value, 1);
      EXPECT_TRUE(std::isnan(value)) << set.name;
    }
  }
}

std::vector<double> exact_attention(const AttentionProblem& x, int64_t token, int64_t head) {
  const int64_t own = x.position + token;
  std::vector<double> mixed(x.width);
  double sum = 0;
  for (int64_t key = own; key >= 0 && own - key < x.window; --key) {
    const float* const query = x.queries + token * x.query_stride + head * x.width;
    const double weight =
        std::exp(x.scale * std::inner_product(query, query + x.width, x.keys + key * x.width, 0.0));
    sum += weight;
    for (int64_t i = 0; i < x.width; ++i) mixed[i] += weight * x.values[key * x.width + i];
  }
  for (double& value : mixed) value /= sum;
  return mixed;
}

TEST(AttentionKernel, AnyShapeAndWindowMatchesFloat64) {
  for (const VectorKernels& set : vector_kernels()) {
    std::mt19937_64 random(5);
    const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
    for (int round = 0; round < 40; ++round) {
      const int64_t tokens = round % 2 == 0 ? 1 : up_to(15), heads = up_to(4), width = up_to(80);
      const int64_t position = up_to(round < 4 ? 400 : 70) - 1, row = heads * width + 3;
      const auto queries = normal_values(tokens * row, 1);
      const auto keys = normal_values((position + tokens) * width, 2);
      const auto values = normal_values((position + tokens) * width, 3);
      std::vector<float> out(tokens * heads * width);
      const AttentionProblem problem{
          tokens,     heads,          width, position,    round % 3 == 0 ? up_to(9) : 1000,
          0.3F,       queries.data(), row,   keys.data(), values.data(),
          out.data(), heads * width};
      attend(set, problem);
      for (int64_t i = 0; i < tokens * heads; ++i) {
        const auto expected = exact_attention(problem, i / heads, i % heads);
        for (int64_t j = 0; j < width; ++j) {
          ASSERT_NEAR(out[i * width + j], expected[j], 1e-5) << set.name << " in round " << round;
        }
      }
    }
  }
}

/// The output, and then the gradients of q, k and v, whose rows are `kRow` apart.
constexpr int64_t kRow = 24;
std::array<std::vector<double>, 4> exact_flash(const FlashProblem& x, StridedRows upstream) {
  std::array<std::vector<double>, 4> all;
  all.fill(std::vector<double>((x.position + x.queries + x.keys) * kRow));
  auto& [out, dq, dk, dv] = all;
  const auto dot = [](const auto* a, const auto* b, int64_t count) {
    return std::inner_product(a, a + count, b, 0.0);
  };
  const auto add = [](double* to, double factor, const float* row, int64_t count) {
    for (int64_t i = 0; i < count; ++i) to[i] += factor * row[i];
  };
  for (int64_t row = 0; row < x.queries; ++row) {
    const int64_t end = x.causal ? x.position + row + 1 : x.keys;
    const int64_t first = x.causal ? std::max<int64_t>(0, end - x.window) : 0;
    std::vector<double> weights(end);
    for (int64_t key = first; key < end; ++key)
      weights[key] = std::exp(x.scale * dot(x.q[row], x.k[key], x.width));
    const double sum = std::reduce(weights.begin(), weights.end());
    for (int64_t key = first; key < end; ++key)
      add(&out[row * kRow], weights[key] /= sum, x.v[key], x.value_width);
    const double mean = dot(&out[row * kRow], upstream[row], x.value_width);
    for (int64_t key = first; key < end; ++key) {
      const double slope =
          x.scale * weights[key] * (dot(x.v[key], upstream[row], x.value_width) - mean);
      add(&dq[row * kRow], slope, x.k[key], x.width);
      add(&dk[key * kRow], slope, x.q[row], x.width);
      add(&dv[key * kRow], weights[key], upstream[row], x.value_width);
    }
  }
  return all;
}

TEST(FlashAttentionKernel, AnyShapeAndWindowMatchesFloat64) {
  for (const VectorKernels& set : vector_kernels()) {
    std::mt19937_64 random(6);
    const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random() % most); };
    for (int round = 0; round < 12; ++round) {
      const bool causal = round % 4 > 0;
      const int64_t queries = up_to(round < 4 ? 300 : 40), position = up_to(500) - 1;
      const int64_t window = round % 2 == 0 ? 1000 : up_to(300);
      const int64_t first_key = causal ? std::max<int64_t>(0, position + 1 - window) : 0;
      const int64_t keys = position + queries - first_key,
                    values = (position + queries + keys) * kRow;
      std::array<std::vector<float>, 4> given, found;
      for (int i = 0; i < 4; ++i) given[i] = normal_values(values, i);
      found.fill(std::vector<float>(values));
      std::vector<float> logsumexp(queries);
      const auto rows = [](std::vector<float>& all) { return StridedRows{all.data(), kRow}; };
      const FlashProblem problem{queries,        position,        first_key,      keys,
                                 causal,         window,          up_to(kRow),    up_to(kRow),
                                 0.3F,           rows(given[1]),  rows(found[0]), rows(given[2]),
                                 rows(given[3]), logsumexp.data()};
      flash_forward(set, problem);
      flash_backward(set, problem,
                     {rows(given[0]), rows(found[1]), rows(found[2]), rows(found[3])});
      const auto expected = exact_flash(problem, rows(given[0]));
      for (int i = 0; i < 4; ++i) {
        for (int64_t j = 0; j < values; ++j)
          ASSERT_NEAR(found[i][j], expected[i][j], 2e-5)
              << set.name << ", round " << round << ", " << i;
      }
    }
  }
}

}  // namespace
