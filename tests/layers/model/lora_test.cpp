#include "support/ranks.h"

namespace {

namespace nn = torch::nn;

/// A fused column layer of 2 : 1 : 1, whose parts are multiplied, and a row layer.
struct Pair : nn::Cloneable<Pair> {
  explicit Pair(const sw::Group& group, std::optional<int64_t> sequence_dim = {})
      : group(group), sequence_dim(sequence_dim) {
    torch::manual_seed(1);
    Pair::reset();
  }
  void reset() override {
    up = register_module(
        "up",
        sw::ColumnParallelLinear(
            sw::ColumnParallelLinearOptions(16, 12).segments({2, 1, 1}).sequence_dim(sequence_dim),
            group));
    down = register_module(
        "down", sw::RowParallelLinear(
                    sw::RowParallelLinearOptions(3, 16).sequence_dim(sequence_dim), group));
  }
  static Tensor mix(const Tensor& y) {
    const int64_t n = y.size(-1) / 4;
    const auto parts = y.split_with_sizes({2 * n, n, n}, -1);
    return parts[0].unflatten(-1, {n, 2}).sum(-1).tanh() * parts[1] + parts[2];
  }
  Tensor forward(const Tensor& x) {
    const Tensor y = down(mix(up(sequence_dim ? sw::split_to(x, 0, group) : x)));
    return sequence_dim ? sw::gather_from(y, 0, group) : y;
  }

  sw::Group group;
  std::optional<int64_t> sequence_dim;
  sw::ColumnParallelLinear up{nullptr};
  sw::RowParallelLinear down{nullptr};
};

const std::vector<sw::LoraEntry> kPlan = {{"up", 3, 6, 2}, {"up", 2, {}, 0}, {"down", 4, 2}};

Tensor whole(const sw::LinearBase& layer, const std::string& name, const Tensor& x) {
  return sw::whole_tensor(x, layer.placements()[name]);
}

/// Adapters with no B left at zero.
void adapt(Pair& model) {
  sw::add_lora(model, kPlan);
  sw::initialize(sw::lora_adapters(model),
                 [](const std::string&, const Tensor& values) { values.normal_(); });
  model.to(shared_groups().device(), torch::kDouble);
}

using Lora = OnEachGroup;
ON_EACH(Lora);

TEST_P(Lora, GivesTheOutputAndGradientsOfPlainProducts) {
  for (const int variant : {0, 1, 2, 3}) {
    SCOPED_TRACE(variant);
    Pair model(group, variant % 2 == 1 ? std::optional<int64_t>(0) : std::nullopt);
    if (variant >= 2) sw::quantize(model, {"up", "down"});
    const Tensor x = random_tensor({5, 16}, 1).requires_grad_();
    model.to(shared_groups().device(), torch::kDouble);
    int64_t calls = group.counters().calls;
    model.forward(x);
    const int64_t plain_calls = group.counters().calls - calls;
    adapt(model);
    calls = group.counters().calls;
    const Tensor y = model.forward(x);
    EXPECT_EQ(group.counters().calls - calls, plain_calls);

    std::vector<Tensor> ours = {x}, leaves = {x.detach().requires_grad_()}, weights;
    const std::array<const sw::LinearBase*, 2> layers = {model.up.get(), model.down.get()};
    for (const sw::LinearBase* layer : layers) {
      ours.insert(ours.end(), {layer->lora_a, layer->lora_b});
      leaves.push_back(whole(*layer, "lora_a", layer->lora_a).requires_grad_());
      leaves.push_back(whole(*layer, "lora_b", layer->lora_b).requires_grad_());
      weights.push_back(whole(*layer, "weight", layer->weight).to(torch::kDouble));
      if (variant >= 2)
        weights.back() *= whole(*layer, "weight_scale", layer->weight_scale).unsqueeze(1);
    }
    const Tensor change = torch::cat(
        {leaves[2].slice(0, 0, 6).slice(1, 0, 2).mm(leaves[1].slice(0, 0, 2)),
         torch::zeros({3, 16}, doubles()), 2 * leaves[2].slice(0, 9).mm(leaves[1].slice(0, 2))});
    const Tensor hidden =
        torch::linear(leaves[0], weights[0] + change, whole(*model.up, "bias", model.up->bias));
    const Tensor expected = torch::linear(
        Pair::mix(hidden), weights[1] + 0.5 * leaves[4].mm(leaves[3]), model.down->bias);
    EXPECT_CLOSE(y, expected, 1e-9);
    const Tensor upstream = random_tensor(y.sizes(), 2);
    y.backward(upstream);
    expected.backward(upstream);
    EXPECT_CLOSE(x.grad(), leaves[0].grad(), 1e-8);
    for (size_t i = 1; i < ours.size(); ++i) {
      EXPECT_CLOSE(whole(*layers.at((i - 1) / 2), i % 2 == 1 ? "lora_a" : "lora_b", ours[i].grad()),
                   leaves[i].grad(), 1e-8)
          << i;
    }
    EXPECT_FALSE(model.up->weight.grad().defined() || model.down->bias.grad().defined());
  }
}

TEST_P(Lora, SecondDerivativesAnd16BitsAgreeWithOneProcess) {
  const auto gradient = [](const sw::Group& over, at::ScalarType dtype) {
    Pair model(over, 0);
    adapt(model);
    for (const Tensor& parameter : sw::lora_adapters(model)->parameters())
      parameter.detach().div_(8);
    model.to(dtype);
    const Tensor x = random_tensor({5, 16}, 1).to(dtype).requires_grad_();
    const Tensor y = model.forward(x).sin().sum();
    torch::autograd::grad({y}, {x}, {}, true, true)[0].square().sum().backward();
    return model.up->lora_a.grad();
  };
  const Tensor exact = gradient({}, torch::kDouble);
  EXPECT_CLOSE(gradient(group, torch::kDouble), exact);
  EXPECT_CLOSE(gradient(group, torch::kBFloat16), exact.to(torch::kFloat),
               0.05 * exact.abs().max().item<double>());
}

TEST_P(Lora, AIsDrawnWithTheWholeFanIn) {
  nn::Sequential model(sw::RowParallelLinear(16, 2, group));
  torch::manual_seed(5);
  sw::add_lora(model, {{"0", 64}});
  torch::manual_seed(5);
  const auto layer = model->ptr<sw::RowParallelLinearImpl>(0);
  EXPECT_CLOSE(whole(*layer, "lora_a", layer->lora_a), torch::empty({64, 16}).uniform_(-0.25, 0.25),
               1e-7);
  EXPECT_SAME(layer->lora_b, torch::zeros({2, 64}));
}

TEST_P(Lora, AnAdapterInSharedWeightsSeesEveryRanksTokens) {
  for (const bool is_int8 : {false, true}) {
    nn::Sequential plain(sw::Linear(1, 1));
    if (is_int8) sw::quantize(plain, {"0"});
    sw::SharedWeights<nn::Sequential> model(plain, group);
    sw::add_lora(model, {{"0", 1}});
    model->to(shared_groups().device(), torch::kDouble);
    const auto layer = model->ptr<sw::LinearImpl>(0);
    layer->lora_a.detach().fill_(1);
    model->forward(values({{2.0 * rank + 1}})).sum().backward();
    EXPECT_EQ(layer->lora_b.grad().item<double>(), size * size);
    EXPECT_EQ(layer->lora_a.grad().item<double>(), 0);
  }
}

TEST_P(Lora, ClonesKeepAndMergesAbsorbTheAdapters) {
  const Tensor x = random_tensor({5, 16}, 1);
  for (const bool is_int8 : {false, true}) {
    Pair model(group);
    if (is_int8) sw::quantize(model, {"up", "down"});
    adapt(model);
    const Tensor expected = model.forward(x);
    if (!is_int8) {
      const auto clone = std::dynamic_pointer_cast<Pair>(model.clone());
      EXPECT_SAME(clone->forward(x), expected);
      EXPECT_TRUE(clone->named_parameters()["up.lora_b"].is_same(clone->up->lora_b));
      EXPECT_FALSE(clone->up->lora_b.is_same(model.up->lora_b));
    }
    sw::merge_lora(model);
    EXPECT_EQ(model.parameters().size(), 4U);
    EXPECT_CLOSE(model.forward(x), expected,
                 (is_int8 ? 0.1 : 1e-12) * expected.abs().max().item<double>());
  }
}

TEST_P(Lora, APlanThatDoesNotFitChangesNothing) {
  Pair model(group);
  model.register_module("table", sw::Embedding(3, 3));
  const auto error = [&](const std::vector<sw::LoraEntry>& plan) {
    return error_of<sw::ConfigError>([&] { sw::add_lora(model, plan); });
  };
  EXPECT_THAT(error({}), Mentions("empty"));
  EXPECT_THAT(error({{"upp", 1}, {"down", 0}, {"table", 1}, {"up", 1, {}, 3}}),
              Mentions("`upp` matches no module", "rank 0", "only a Linear", "no segment 3"));
  EXPECT_THAT(error({{"up", 1}, {"up", 2, {}, 1}}), Mentions("matches it too"));
  EXPECT_TRUE(model.up->weight.requires_grad() && !model.up->lora_a.defined());
  if (world().size() > 1) {
    const sw::ProcessGroupManager groups(test_layout());
    const sw::Linear layer(2, 2);
    const nn::Sequential wrapped(layer);
    const sw::DistributedDataParallel ddp(wrapped, groups);
    EXPECT_THAT(error_of<sw::ConfigError>([&] { sw::add_lora(wrapped, {{"0", 1}}); }),
                Mentions("DistributedDataParallel"));
  }
  const sw::Embedding table(3, 2);
  sw::Linear head(2, 3);
  head->tie_weight(table);
  const nn::Sequential tied(table, head);
  sw::add_lora(tied, {{"1", 1}});
  EXPECT_THAT(error_of<sw::ConfigError>([&] { sw::merge_lora(tied); }), Mentions("tied"));
}

}  // namespace
