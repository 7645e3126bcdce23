// tests/models compares whole decoders of these steps with the ordinary forward pass.

#include "support/ranks.h"

namespace {

namespace inference = sw::inference;

/// Attention with equal scores, over the values 1, 2, 3 and so on, fed in runs of these lengths.
Tensor means_of_seen_values(at::ScalarType dtype, const std::vector<int64_t>& runs,
                            int64_t window) {
  const auto options = doubles().dtype(dtype);
  const Tensor keys = torch::full({2, 1, 5, 1}, NAN, options), cached_values = keys.clone();
  std::vector<Tensor> results;
  int64_t position = 0;
  for (const int64_t count : runs) {
    const Tensor zeros = torch::zeros({count, 1}, options);
    const Tensor fresh = torch::arange(position + 1, position + count + 1, options).unsqueeze(1);
    results.push_back(torch::empty_like(zeros));
    inference::attend(results.back(), zeros, zeros, fresh, keys, cached_values,
                      {{1, position, count}}, {.window = window});
    position += count;
  }
  return torch::cat(results).flatten().to(torch::kDouble);
}

TEST(Inference, NewTokensSeeTheCacheAndAWindowShowsThatManyKeys) {
  for (const auto dtype : {torch::kFloat, torch::kDouble}) {
    EXPECT_CLOSE(means_of_seen_values(dtype, {2, 2}, 0), values({1.0, 1.5, 2.0, 2.5}), 1e-6);
    for (const auto& runs : std::vector<std::vector<int64_t>>{{5}, {1, 1, 1, 1, 1}, {2, 3}}) {
      EXPECT_CLOSE(means_of_seen_values(dtype, runs, 3), values({1.0, 1.5, 2.0, 3.0, 4.0}), 1e-6);
    }
  }
}

TEST(Inference, ARowLayerAddsItsBiasOnceForAnyWeightsAndRows) {
  for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kHalf, torch::kChar}) {
    torch::manual_seed(1);
    const sw::RowParallelLinear layer(301, 203, world());
    const torch::nn::Sequential model(layer);
    dtype == torch::kChar ? sw::quantize(model, {"0"}) : model.ptr()->to(dtype);
    model.ptr()->to(doubles().device());
    const auto state = sw::full_state(model, shared_groups());
    Tensor weight = state["0.weight"].to(torch::kDouble);
    if (dtype == torch::kChar) weight *= state["0.weight_scale"].unsqueeze(1);
    for (const int64_t rows : {1, 9, 70}) {
      const Tensor x = (random_tensor({rows, 301}, 2) * 8).round() / 8;  // exact in 16 bits
      const Tensor out = torch::empty({rows, 203}, doubles().dtype(torch::kFloat));
      inference::linear(out, sw::split_to(x, 1, world()).to(torch::kFloat), *layer);
      EXPECT_CLOSE(out.to(torch::kDouble),
                   torch::linear(x, weight, state["0.bias"].to(torch::kDouble)), 1e-5)
          << dtype << " on " << rows << " rows";
    }
  }
}

TEST(Inference, ALinearMayWriteBesideItsInputButNotOverIt) {
  const sw::Linear layer(4, 4);
  const Tensor memory = torch::arange(12, torch::kFloat).view({3, 4});
  const auto rows = [&](int64_t first, int64_t count) { return memory.narrow(0, first, count); };
  for (const int64_t first : {0, 1}) {
    EXPECT_THAT(error_of<sw::Error>([&] { inference::linear(rows(first, 2), rows(0, 2), *layer); }),
                Mentions("`out` overlaps `x`"));
  }
  inference::linear(rows(1, 1), rows(0, 1), *layer);
  EXPECT_CLOSE(rows(1, 1), torch::linear(rows(0, 1), layer->weight, layer->bias).detach(), 1e-5);
}

TEST(Inference, MatricesThatDoNotFitAreRefused) {
  const auto refusal = [](const auto& call) { return error_of<sw::Error>(call); };
  const Tensor x = torch::ones({2, 4}), wide = torch::ones({2, 6}),
               cache = torch::ones({1, 1, 3, 4});
  EXPECT_THAT(refusal([&] { inference::add(x, wide); }), Mentions("inference::add", "[2, 6]"));
  EXPECT_THAT(refusal([&] { inference::copy(x, x.t()); }), Mentions("the same rows"));
  EXPECT_THAT(refusal([&] { inference::zero(x.to(torch::kHalf)); }), Mentions("give float32"));
  EXPECT_THAT(refusal([&] { inference::normalize(x, x, torch::ones(3), {}, {}); }),
              Mentions("3 values"));
  EXPECT_THAT(refusal([&] { inference::activate(x, wide, inference::Activation::Relu); }),
              Mentions("[2, 6]"));
  EXPECT_THAT(refusal([&] { inference::rotate(x, x, x, 4); }), Mentions("heads of width 4"));
  EXPECT_THAT(refusal([&] { inference::linear(x, x, *sw::Linear(4, 6)); }), Mentions("[6, 4]"));
  EXPECT_THAT(refusal([&] { inference::embed(x, {0, 3}, *sw::Embedding(3, 4)); }),
              Mentions("the id 3"));
  EXPECT_THAT(refusal([&] { inference::attend(x, x, x, x, cache, cache, {{0, 2, 2}}, {}); }),
              Mentions("2 tokens from position 2"));
}

}  // namespace
