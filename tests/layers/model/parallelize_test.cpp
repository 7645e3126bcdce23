#include <ATen/CPUGeneratorImpl.h>

#include "support/ranks.h"
#include "support/warnings.h"

namespace {

namespace nn = torch::nn;

template <typename Linear>
struct Gated : nn::Cloneable<Gated<Linear>> {
  Gated() { Gated::reset(); }
  void reset() override {
    up = this->register_module("up", Linear(4, 10));
    down = this->register_module("down", Linear(5, 4));
  }
  Tensor forward(const Tensor& x) {
    const auto halves = up(x).tensor_split(2, -1);
    return x + down(halves[0].sigmoid() * halves[1]);
  }
  Linear up{nullptr}, down{nullptr};
};

struct Net : nn::Cloneable<Net> {
  Net() { Net::reset(); }
  void reset() override {
    tokens = register_module("tokens", sw::Embedding(7, 4));
    blocks = register_module("blocks", nn::Sequential(Gated<sw::Linear>(), Gated<sw::Linear>()));
    head = register_module("head", sw::Linear(4, 7));
    head->tie_weight(tokens);
  }
  Tensor forward(const Tensor& ids) { return head(blocks->forward(tokens(ids))); }
  sw::Embedding tokens{nullptr};
  nn::Sequential blocks{nullptr};
  sw::Linear head{nullptr};
};

sw::Plan plan_of(const std::string& entries) {
  return test_layout("{plan: {" + entries + "}}").plan;
}

const std::string kPlan =
    "tokens: vocab, head: {style: column, gather_output: true}, "
    "'blocks.*.up': {style: column, segments: [1, 1]}, 'blocks.*.down': row";

TEST(Parallelize, DropInsAreTheStockLayersUntilSplit) {
  torch::manual_seed(1);
  Gated<nn::Linear> stock;
  torch::manual_seed(1);
  Gated<sw::Linear> ours;
  const Tensor x = torch::randn({3, 4});
  EXPECT_SAME(ours.forward(x), stock.forward(x));
}

TEST(Parallelize, KeepsValuesGradientsAndTies) {
  const auto& groups = shared_groups();
  torch::manual_seed(1);
  Net split;
  const auto twin = std::dynamic_pointer_cast<Net>(split.clone());
  sw::parallelize(split, plan_of(kPlan), groups);
  const auto model = std::dynamic_pointer_cast<Net>(split.clone());
  EXPECT_TRUE(model->head->weight.is_same(model->tokens->weight));
  EXPECT_EQ(model->head->weight.size(0),
            sw::Partition::even(7, groups.tensor().size()).size(groups.tensor().rank()));
  EXPECT_EQ(split.head->weight.storage().nbytes(), split.head->weight.nbytes());

  const Tensor ids = values({0, 6, 3}).to(torch::kLong);
  std::vector<Tensor> outputs;
  for (const auto& net : {model, twin}) {
    net->to(groups.device(), torch::kDouble);
    outputs.push_back(net->forward(ids));
    outputs.back().backward(random_tensor({3, 7}, 1));
  }
  EXPECT_CLOSE(outputs[0], outputs[1]);
  const auto gradients = sw::full_gradients(model, groups);
  for (const auto& item : twin->named_parameters())
    EXPECT_CLOSE(gradients[item.key()], item->grad());
}

TEST(Parallelize, ListsEveryProblemAndChangesNothing) {
  Net model;
  model.register_module("stock", nn::Linear(2, 2));
  const auto refusal = [&](const std::string& entries) {
    std::string text = error_of<sw::ConfigError>(
        [&] { sw::parallelize(model, plan_of(entries), shared_groups()); });
    for (const auto& item : model.named_parameters()) {
      EXPECT_SAME(*item, sw::full_state(model, shared_groups())[item.key()]);
    }
    return text;
  };
  EXPECT_THAT(refusal(kPlan + ", stock: row, '*.up': column, blocks: row, blocks.0.down: row"),
              Mentions("`stock`, but a stock torch::nn::Linear", "`*.up` matches no module",
                       "Sequential", "`blocks.*.down` matches it too"));
  EXPECT_THAT(refusal("tokens: column, 'blocks.*.up': {style: column, pieces: 3}"),
              Mentions("style vocab", "3 pieces"));
  EXPECT_THAT(refusal("tokens: vocab, head: row"),
              Mentions("`tokens.weight` (dim 0", "(dim 1", "tied"));
  EXPECT_THAT(refusal("'blocks.*.up': {style: column, bias: false}"), Mentions("drop a bias"));
  EXPECT_THAT(refusal("tokens: vocab"), Mentions("`head.weight` (left whole)"));
}

TEST(Parallelize, WarnsOfAFusedWeightWithoutSegments) {
  const auto warning_for = [](const std::string& entries) {
    Warnings warnings;
    sw::parallelize(Net(), plan_of(entries), shared_groups());
    return warnings.text;
  };
  EXPECT_THAT(warning_for("'blocks.*.up': column, 'blocks.*.down': row"),
              Mentions("`blocks.0.up` is 2 times as wide", "segments"));
  EXPECT_EQ(warning_for(kPlan), "");
}

TEST(SkipInit, DrawsNothingAndRefusesUseUntilFilled) {
  const auto& groups = shared_groups();
  const Tensor state = at::detail::getDefaultCPUGenerator().get_state();
  const auto model = [] {
    const sw::SkipInit skip;
    return std::make_shared<Net>();
  }();
  sw::parallelize(model, plan_of(kPlan), groups);
  model->to(torch::kDouble);
  EXPECT_SAME(at::detail::getDefaultCPUGenerator().get_state(), state);
  const Tensor ids = torch::tensor({1});
  EXPECT_THAT(error_of<sw::Error>([&] { model->forward(ids); }),
              Mentions("Embedding(7, 4)", "SkipInit"));
  model->tokens->reset_parameters();
  EXPECT_THAT(error_of<sw::Error>([&] { model->forward(ids); }),
              Mentions("Linear(4, 10)", "SkipInit"));
  for (const Tensor& parameter : model->parameters()) parameter.detach().zero_();
  EXPECT_SAME(model->forward(ids), torch::zeros({1, 7}, torch::kDouble));
}

TEST(Parallelize, AWeightThatStartsWithNanIsNotTakenForAnUnfilledOne) {
  const sw::SkipInit skip;
  const sw::Linear layer(3, 8);
  const nn::Sequential model(layer);
  Tensor weight = random_tensor({8, 3}, 1).to(torch::kCPU, torch::kFloat);
  weight[0][0] = NAN;
  layer->weight.detach().copy_(weight);
  layer->bias.detach().fill_(NAN);
  EXPECT_TRUE(layer->is_filled());
  sw::parallelize(model, {{.pattern = "0", .style = "column"}}, shared_groups());
  EXPECT_SAME(sw::full_state(model, shared_groups())["0.weight"], weight);
}

}  // namespace
