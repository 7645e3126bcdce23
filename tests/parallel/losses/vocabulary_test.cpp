#include "support/ranks.h"

namespace {

namespace F = torch::nn::functional;
using Options = F::CrossEntropyFuncOptions;

class Vocabulary : public OnEachGroup {
 protected:
  Tensor loss(const Tensor& whole, const Tensor& target, const Options& options = {}) const {
    return sw::vocab_parallel_cross_entropy(sw::split_to(whole, -1, group), target.to(torch::kLong),
                                            whole.size(-1), group, options);
  }
};
ON_EACH(Vocabulary);

TEST_P(Vocabulary, TheLossAndItsGradientEqualStockWithEveryOption) {
  for (const int64_t classes : {11, 2}) {
    Tensor target = (values({{0, 10, 5}, {3, 1, 10}}) % classes).to(torch::kLong);
    for (const int64_t ignored : {-100, 1}) {
      target[1][1] = ignored;
      for (const double smoothing : {0.0, 0.2}) {
        for (const Tensor& weight : {Tensor(), random_tensor({classes}, 1).abs()}) {
          for (const Options::reduction_t reduction :
               std::vector<Options::reduction_t>{torch::kMean, torch::kSum, torch::kNone}) {
            const auto options =
                Options().ignore_index(ignored).label_smoothing(smoothing).weight(weight).reduction(
                    reduction);
            const Tensor x = (5 * random_tensor({2, 3, classes}, 2)).requires_grad_();
            const Tensor ours = loss(x, target, options);
            const Tensor stock = F::cross_entropy(x.transpose(1, 2), target, options);
            EXPECT_CLOSE(ours, stock);
            const Tensor upstream = random_tensor(stock.sizes(), 3);
            EXPECT_CLOSE(torch::autograd::grad({ours}, {x}, {upstream})[0],
                         torch::autograd::grad({stock}, {x}, {upstream})[0]);
          }
        }
      }
    }
  }
}

TEST_P(Vocabulary, NoPaddingLeaksAndSmoothingSpansAllClasses) {
  EXPECT_CLOSE(loss(torch::zeros({1, 5}, doubles()), values({0})), values(1.609438), 1e-6);
  EXPECT_CLOSE(loss(torch::zeros({1, 50257}, doubles()), values({50256})), values(10.824905), 1e-6);
  const auto smooth = Options().label_smoothing(0.1);
  EXPECT_CLOSE(loss(values({{1, 2, 3, 4}}).log(), values({3}), smooth), values(0.975469), 1e-6);
  EXPECT_CLOSE(loss(values({{0, -1000, -1000, -1000}}), values({0}), smooth), values(75));
}

TEST_P(Vocabulary, AShardOfMaskedLogitsAddsNothing) {
  const Tensor x =
      values({{1, 2, 0, 0}}).masked_fill(values({0, 0, 1, 1}) > 0, -INFINITY).requires_grad_();
  const Tensor ours = loss(x, values({1}));
  const Tensor stock = F::cross_entropy(x, values({1}).to(torch::kLong));
  EXPECT_CLOSE(ours, stock);
  EXPECT_CLOSE(torch::autograd::grad({ours}, {x})[0], torch::autograd::grad({stock}, {x})[0]);
}

TEST_P(Vocabulary, SixteenBitLogitsAreTakenInFloat32) {
  const Tensor x = (4 * random_tensor({3, 1001}, 1)).to(torch::kBFloat16);
  const Tensor target = values({0, 500, 1000}).to(torch::kLong);
  EXPECT_CLOSE(loss(x, target), F::cross_entropy(x.to(torch::kFloat), target), 1e-5);
}

TEST_P(Vocabulary, BadArgumentsAreNamed) {
  const Tensor x = torch::zeros({1, 4});
  const Tensor target = torch::tensor({0});
  EXPECT_THAT(error_of<sw::Error>([&] { loss(x, target + 4); }),
              Mentions("the target 4 is out of range"));
  EXPECT_THAT(error_of<sw::Error>([&] { loss(x, target, Options().weight(torch::ones(2))); }),
              Mentions("`weight`"));
  const Tensor part = sw::split_to(x, 1, group);
  EXPECT_THAT(error_of<sw::Error>([&] { sw::vocab_parallel_cross_entropy(part, part, 4, group); }),
              Mentions("probabilities are not supported"));
  // With more than one rank, these are the whole logits.
  EXPECT_THAT(error_of<sw::Error>(
                  [&] { sw::vocab_parallel_cross_entropy(x, target, size > 1 ? 4 : 8, group); }),
              Mentions("[1, 4]", "widths"));
}

TEST_P(Vocabulary, ChoicesEqualThoseOnTheWholeLogits) {
  for (const int64_t classes : {23, 3}) {
    const Tensor whole = random_tensor({2, 4, classes}, 1).round();  // with many ties
    const Tensor part = sw::split_to(whole, -1, group);
    EXPECT_SAME(sw::vocab_parallel_argmax(part, classes, group), whole.argmax(-1));
    const auto [sorted, order] = whole.sort(true, -1, true);
    for (const int64_t k : {int64_t{2}, classes}) {
      const auto [best, indices] = sw::vocab_parallel_topk(part, k, classes, group);
      EXPECT_SAME(best, sorted.slice(-1, 0, k));
      EXPECT_SAME(indices, order.slice(-1, 0, k));
    }
  }
}

TEST_P(Vocabulary, SamplesFollowTheTopKAndAgreeOnAllRanks) {
  const Tensor whole = (2 * values({1.0, 0.5, 3.0, 0.1, 0.2}).log()).expand({4000, 5});
  torch::manual_seed(rank);
  const Tensor drawn = sw::vocab_parallel_sample(sw::split_to(whole, 1, group), 2, 2, 5, group);
  torch::manual_seed(0);
  EXPECT_SAME(drawn, sw::vocab_parallel_sample(whole, 2, 2, 5, sw::Group()));
  EXPECT_CLOSE(drawn.bincount({}, 5).to(torch::kDouble) / 4000, values({0.25, 0.0, 0.75, 0.0, 0.0}),
               0.03);
}

}  // namespace
