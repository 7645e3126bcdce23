#include "support/draws.h"

namespace {

namespace nn = torch::nn;

using Experts = OnEachGroup;
ON_EACH(Experts);
using ExpertsWithPeers = OnEachGroup;
WITH_PEERS(ExpertsWithPeers);

/// `[tokens, experts, out]`: every expert's output for its own `[tokens, experts, in]` rows.
Tensor all_experts(const nn::Linear& stacked, const Tensor& x) {
  const Tensor weights = stacked->weight.unflatten(0, {x.size(1), -1});
  const Tensor y = (x.unsqueeze(2) * weights).sum(3);
  return stacked->bias.defined() ? y + stacked->bias.view({x.size(1), -1}) : y;
}

struct Case {
  int64_t experts, k, width, hidden;
  sw::Partition tokens;
  Tensor choices;
  bool has_bias = true;
  bool twice = false;  // differentiated
  torch::Dtype dtype = torch::kDouble;
  double tolerance = 1e-9;
};

/// The twin runs every expert on every token, and then picks.
void expect_dense_mixture(const Case& n, const sw::Group& group) {
  const auto device = doubles().device();
  torch::manual_seed(1);
  const nn::Linear stock_up(nn::LinearOptions(n.width, n.experts * n.hidden).bias(n.has_bias));
  const nn::Linear stock_down(nn::LinearOptions(n.hidden, n.experts * n.width).bias(n.has_bias));
  torch::manual_seed(1);
  sw::ExpertLinear up(n.experts, nn::LinearOptions(n.width, n.hidden).bias(n.has_bias), group);
  sw::ExpertLinear down(n.experts, nn::LinearOptions(n.hidden, n.width).bias(n.has_bias), group);
  nn::ModuleList twin(stock_up, stock_down), model(up, down);
  twin->to(n.dtype);
  twin->to(device, torch::kDouble);
  model->to(device, n.dtype);
  const auto run_backward = [&](const Tensor& x, const Tensor& y, const Tensor& upstream) {
    const Tensor loss = (y * upstream).sum();
    (n.twice ? torch::autograd::grad({loss}, {x}, {}, true, true)[0].square().sum() : loss)
        .backward();
  };
  const auto input = [&](int64_t width, int64_t seed) {
    return random_tensor({n.tokens.total(), width}, seed).to(n.dtype).to(torch::kDouble);
  };
  const Tensor whole = input(n.width, 1).requires_grad_();
  const Tensor whole_weights = input(n.k, 2).requires_grad_();
  const Tensor outputs = all_experts(
      stock_down, all_experts(stock_up, whole.unsqueeze(1).expand({-1, n.experts, -1})).tanh());
  const Tensor picked = outputs.gather(1, n.choices.unsqueeze(2).expand({-1, -1, n.width}));
  const Tensor expected = (picked * whole_weights.unsqueeze(2)).sum(1);
  run_backward(whole, expected, input(n.width, 3));

  const auto own = [&](const Tensor& all) { return sw::local_part(all, {{0, n.tokens, group}}); };
  const Tensor x = own(whole).to(n.dtype).requires_grad_();
  const Tensor weights = own(whole_weights).to(n.dtype).requires_grad_();
  const Tensor y = sw::route_to_experts(x, own(n.choices), weights, n.experts, group,
                                        [&](const Tensor& rows, const auto& by_expert) {
                                          return down(up(rows, by_expert).tanh(), by_expert);
                                        });
  run_backward(x, y, own(input(n.width, 3)).to(n.dtype));
  const auto is_right = [&](const Tensor& found, const Tensor& exact) {
    const double scale = exact.numel() > 0 ? 1 + exact.abs().max().item<double>() : 1;
    return is_close(found.to(torch::kDouble), exact, n.tolerance * scale);
  };
  EXPECT_EQ(y.dtype(), n.dtype);
  EXPECT_TRUE(is_right(y, own(expected)));
  EXPECT_TRUE(is_right(x.grad(), own(whole.grad())));
  EXPECT_TRUE(is_right(weights.grad(), own(whole_weights.grad())));
  const auto gradients = sw::full_gradients(model, shared_groups());
  for (const auto& item : twin->named_parameters()) {
    if (!item->grad().defined()) continue;  // the last bias has no second derivative
    EXPECT_TRUE(is_right(gradients[item.key()], item->grad())) << item.key();
  }
}

Tensor some_choices(int64_t tokens, int64_t k, int64_t among, int64_t seed) {
  return (random_tensor({tokens, k}, seed).abs() * 1000).to(torch::kLong).remainder(among);
}

TEST_P(Experts, EqualADenseMixtureForAnySizesAndChoices) {
  Draws draw(size);
  for (int round = 0; round < 30; ++round) {
    const int64_t experts = draw.between(1, 9), k = draw.between(1, 3);
    const sw::Partition tokens = draw.partition(draw.between(0, 14), size);
    // Often all tokens choose the first expert, or the first few.
    const int64_t among = draw.coin() ? experts : draw.coin() ? 1 : draw.between(1, experts);
    SCOPED_TRACE(
        c10::str("round ", round, ": ", among, " of ", experts, " experts, tokens ", tokens));
    expect_dense_mixture(
        {experts, k, draw.between(1, 4), draw.between(1, 5), tokens,
         some_choices(tokens.total(), k, among, round), draw.coin(), round % 3 == 0},
        group);
  }
}

TEST(ExpertsAtScale, FloatsAndSixteenBitsAreRightAtRealWidths) {
  Case n{5, 2, 72, 130, sw::Partition::even(75, world().size()), some_choices(75, 2, 5, 1)};
  for (const auto& [dtype, tolerance] :
       {std::pair{torch::kFloat, 1e-5}, {torch::kBFloat16, 0.03}}) {
    n.dtype = dtype;
    n.tolerance = tolerance;
    expect_dense_mixture(n, world());
  }
}

TEST(ExpertsAtScale, Float32GradientsAreNotRounded) {
  sw::ExpertLinear layer(1, nn::LinearOptions(2, 2), sw::Group());
  layer->to(doubles().device(), torch::kBFloat16);
  sw::use_float32_gradients(layer);
  const Tensor ones = torch::ones({257, 2}, doubles().dtype(torch::kBFloat16));
  layer(ones, sw::Partition::from_sizes({257})).backward(ones);
  for (const Tensor& parameter : layer->parameters())
    EXPECT_SAME(parameter.grad(), torch::full_like(parameter, 257, torch::kFloat));
}

TEST_P(Experts, GradientsDoNotGrowWithTheRanksAndUnusedOnesAreZero) {
  sw::ExpertLinear layer(3, nn::LinearOptions(1, 1).bias(false), group);
  layer->to(doubles().device(), torch::kDouble);
  const Tensor x = sw::split_to(values({{1}, {3}}), 0, group).requires_grad_();
  for (int step = 0; step < 2; ++step) {
    layer->zero_grad();
    torch::full_like(layer->weight, NAN).reset();  // what the gradient's memory held before
    const Tensor y = sw::route_to_experts(
        x, torch::zeros_like(x, torch::kLong), torch::ones_like(x), 3, group,
        [&](const Tensor& rows, const auto& by_expert) { return layer(rows, by_expert); });
    (sw::reduce_from(y.sum(), group) / 2).backward();
    EXPECT_CLOSE(sw::all_gather(layer->weight.grad(), 0, group), values({{2}, {0}, {0}}));
  }
}

TEST_P(Experts, AFunctionMayReturnANewTensorForNoRows) {
  for (const bool input_learns : {true, false}) {
    const Tensor x = torch::ones({2, 3}, doubles()).requires_grad_(input_learns);
    const Tensor ones = torch::ones({2, 1}, doubles()), factor = values(2).requires_grad_();
    const auto first_expert = [&](const Tensor& rows, const sw::Partition&) {
      return rows.size(0) > 0 ? factor * rows : torch::empty({0, 3}, rows.options());
    };
    sw::route_to_experts(x, ones.to(torch::kLong) - 1, ones, size, group, first_expert)
        .sum()
        .backward();
    EXPECT_TRUE(!input_learns || is_close(x.grad(), torch::full_like(x, 2)));
    EXPECT_TRUE(rank > 0 || is_close(factor.grad(), values(6 * size)));
  }
}

TEST_P(Experts, TheBalancingLossIsTheWholeBatchs) {
  const auto own = [&](const Tensor& all) { return sw::split_to(all.detach(), 0, group); };
  const Tensor opposite = values({{0.9, 0.1}, {0.1, 0.9}});
  EXPECT_CLOSE(sw::load_balancing_loss(own(opposite), own(opposite.argmax(1, true)), group),
               values(1));

  const Tensor whole = random_tensor({7, 5}, 1).softmax(1).requires_grad_();
  const Tensor choices = std::get<1>(whole.topk(2));
  const Tensor shares = torch::zeros_like(whole).scatter(1, choices, 1).mean(0);
  const Tensor expected = 5 * (shares * whole.mean(0)).sum();
  expected.backward();
  const Tensor probabilities = own(whole).requires_grad_();
  const Tensor loss = sw::load_balancing_loss(probabilities, own(choices), group);
  EXPECT_CLOSE(loss, expected);
  loss.backward();
  const int copies = GetParam() == "tensor" ? 1 : shared_groups().data().size();
  EXPECT_CLOSE(probabilities.grad() / copies, own(whole.grad()));
}

const sw::ExpertFunction kIdentity = [](const Tensor& rows, const sw::Partition&) { return rows; };

TEST_P(Experts, MistakesAreNamed) {
  const Tensor x = random_tensor({2, 3}, 1), weights = random_tensor({2, 1}, 2);
  const Tensor choices = torch::ones_like(weights, torch::kLong);
  const auto refusal = [&](const Tensor& rows, const Tensor& chosen, int64_t count,
                           const sw::ExpertFunction& experts = kIdentity) {
    return error_of<sw::Error>(
        [&] { sw::route_to_experts(rows, chosen, weights, count, group, experts); });
  };
  EXPECT_THAT(refusal(x, choices, 1), Mentions("route_to_experts", "expert 1 is out of range"));
  EXPECT_THAT(refusal(x, choices, 0), Mentions("0 experts"));
  EXPECT_THAT(refusal(x, weights, 2), Mentions("give integers"));
  EXPECT_THAT(refusal(x, choices.repeat({1, 2}), 2), Mentions("`weights` is [2, 1]"));
  EXPECT_THAT(refusal(x.unsqueeze(2), choices, 2), Mentions("flatten"));
  EXPECT_THAT(refusal(x, choices, 2, [](auto&, auto&) { return Tensor(); }), Mentions("no tensor"));
  EXPECT_THAT(error_of<sw::Error>([&] { sw::load_balancing_loss(-x.abs().cpu(), choices, group); }),
              Mentions("softmax"));
  sw::ExpertLinear layer(3 * size, nn::LinearOptions(3, 3), group);
  layer->to(x.device(), torch::kDouble);
  EXPECT_THAT(
      refusal(x, choices, 2 * size, [&](auto& rows, auto& counts) { return layer(rows, counts); }),
      Mentions("this rank's 3 experts"));
  EXPECT_THAT(error_of<sw::ConfigError>([&] { sw::add_lora(nn::ModuleList(layer), {{"0", 2}}); }),
              Mentions("ExpertLinear"));
  EXPECT_THAT(
      error_of<sw::ConfigError>([&] { sw::ExpertLinear(0, nn::LinearOptions(1, 1), group); }),
      Mentions("ExpertLinear(0 x 1, 1)"));
}

TEST_P(ExpertsWithPeers, RanksThatDisagreeGetAnError) {
  const Tensor x = random_tensor({2, 3}, 1), weights = random_tensor({2, 1}, 2);
  const Tensor choices = torch::ones_like(weights, torch::kLong);
  const auto mismatch = [&](const Tensor& rows, const Tensor& chosen, int64_t count) {
    return error_of<sw::MismatchError>(
        [&] { sw::route_to_experts(rows, chosen, weights, count, group, kIdentity); });
  };
  EXPECT_THAT(mismatch(x, choices, rank == 0 ? 2 : 3), Mentions("2 experts", "3 experts"));
  EXPECT_THAT(mismatch(x, choices * (rank == 0 ? 7 : 1), 2), Mentions("expert 7"));
  EXPECT_THAT(mismatch(x.clone().requires_grad_(rank == 0), choices, 2),
              Mentions("needs no gradient"));
}

}  // namespace
