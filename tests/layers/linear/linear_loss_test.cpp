#include "support/ranks.h"

namespace {

using Options = torch::nn::functional::CrossEntropyFuncOptions;

class LinearLoss : public OnEachGroup {
 protected:
  /// Builds both layers, with `rows` x 3 tokens of which a fifth are ignored.
  void build(int64_t vocabulary, int64_t rows, bool bias = true,
             std::optional<int64_t> sequence_dim = {}) {
    torch::manual_seed(0);
    stock = torch::nn::Linear(torch::nn::LinearOptions(5, vocabulary).bias(bias));
    torch::manual_seed(0);
    head = sw::ColumnParallelLinear(
        sw::ColumnParallelLinearOptions(5, vocabulary).bias(bias).sequence_dim(sequence_dim),
        group);
    stock->to(doubles().device(), torch::kDouble);
    head->to(doubles().device(), torch::kDouble);
    x = (3 * random_tensor({rows, 3, 5}, 1)).requires_grad_();
    target = torch::randint(vocabulary, {rows, 3})
                 .masked_fill_(torch::rand({rows, 3}) < 0.2, -100)
                 .to(x.device());
    split = sequence_dim;
  }
  Tensor ours(const Options& options) {
    return head->cross_entropy(split ? sw::split_to(x, *split, group) : x, target, options);
  }
  Tensor expected(const Options& options) {
    const Tensor loss =
        torch::nn::functional::cross_entropy(stock(x).flatten(0, 1), target.flatten(), options);
    return loss.dim() == 0 ? loss : loss.view(target.sizes());
  }

  /// The loss and all gradients, twice from one graph. `order` 2 differentiates a gradient.
  void compare(const Options& options, int order = 1) {
    std::array losses = {ours(options), expected(options)};
    EXPECT_CLOSE(losses[0], losses[1], 1e-9);
    for (Tensor& loss : losses) {
      loss = (loss * random_tensor(loss.sizes(), 2)).sum();
      if (order == 2) loss = torch::autograd::grad({loss}, {x}, {}, true, true)[0].square().sum();
    }
    const auto gradients = [&](const Tensor& loss, std::vector<Tensor> leaves) {
      leaves.push_back(x);
      return torch::autograd::grad({loss}, leaves, {}, /*retain_graph=*/true);
    };
    const auto wanted = gradients(losses[1], stock->parameters());
    for (int pass = 0; pass < 2; ++pass) {
      const auto found = gradients(losses[0], head->parameters());
      EXPECT_CLOSE(found.back(), wanted.back(), 1e-9);
      for (size_t i = 0; i + 1 < found.size(); ++i)
        EXPECT_CLOSE(sw::whole_tensor(found[i], head->placements().at("weight")), wanted[i], 1e-9);
    }
  }

  torch::nn::Linear stock{nullptr};
  sw::ColumnParallelLinear head{nullptr};
  Tensor x, target;
  std::optional<int64_t> split;
};
ON_EACH(LinearLoss);

TEST_P(LinearLoss, EqualsTheStockLayerAndLossWithEveryOption) {
  for (const int64_t vocabulary : {2, 11}) {  // 2 leaves some ranks without a class
    for (const auto& reduction :
         std::vector<Options::reduction_t>{torch::kMean, torch::kSum, torch::kNone}) {
      build(vocabulary, 4, vocabulary == 11);
      compare(Options().reduction(reduction));
      compare(Options().reduction(reduction).label_smoothing(0.1));
      compare(Options().reduction(reduction).label_smoothing(0.2).weight(
          random_tensor({vocabulary}, 3).abs()));
    }
  }
}

TEST_P(LinearLoss, WorksThroughManyTokensInPieces) {
  build(int64_t{16'400} * size, 150);  // 450 tokens, most with a target; a piece has at most 256
  const int64_t before = group.counters().calls;
  ours(Options());
  EXPECT_EQ(group.counters().calls - before, size > 1 ? 2 : 0);
  compare(Options());
}

TEST_P(LinearLoss, TakesSequenceShardsNoTargetsAndSecondDerivatives) {
  build(11, 4, true, 1);
  compare(Options());
  compare(Options(), 2);
  build(11, 4);
  compare(Options(), 2);
  target.fill_(-100);
  compare(Options());
  build(11, 0);
  compare(Options().reduction(torch::kSum));
}

TEST_P(LinearLoss, ATiedWeightCountsOnceInAGradientThatHasAGraph) {
  build(11, 4, false);
  sw::Embedding table(11, 5, group);
  table->to(doubles().device(), torch::kDouble);
  head->tie_weight(table);
  const auto gradient = [&](bool with_graph) {
    return torch::autograd::grad({head->cross_entropy(table(target.abs() % 11), target)},
                                 {table->weight}, {}, true, with_graph)[0];
  };
  const Tensor plain = gradient(false);
  EXPECT_CLOSE(gradient(true), plain);
}

TEST_P(LinearLoss, SixteenBitWeightsGiveAFloat32Loss) {
  for (const auto dtype : {torch::kBFloat16, torch::kHalf}) {
    build(11, 4);
    head->to(dtype);
    const Tensor loss = head->cross_entropy(x.to(dtype), target);
    EXPECT_CLOSE(loss, expected({}).to(torch::kFloat), 0.03);
    loss.backward();
    expected({}).backward();
    EXPECT_CLOSE(sw::full_gradients(head, shared_groups())["weight"],
                 stock->weight.grad().to(dtype), 0.02);
  }
}

TEST_P(LinearLoss, BadArgumentsAreNamed) {
  build(11, 4);
  EXPECT_THAT(error_of<sw::Error>([&] { head->cross_entropy(x, target[0]); }),
              Mentions("one index for each row"));
  sw::Linear row(5, 11);
  row->split(sw::RowParallelLinearOptions(5, 11).input_is_parallel(false), group);
  EXPECT_THAT(error_of<sw::Error>([&] { row->cross_entropy(x, target); }),
              Mentions("column layer"));
}

}  // namespace
