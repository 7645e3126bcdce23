#include "support/ranks.h"

namespace {

namespace nn = torch::nn;

using SyncBatchNorm = OnEachGroup;
ON_EACH(SyncBatchNorm);

// The group is a model axis, data, or both. On dims 0 and 2 some ranks get nothing.
TEST_P(SyncBatchNorm, EqualsStockOnTheWholeBatch) {
  const auto& groups = shared_groups();
  for (const auto& options :
       {nn::BatchNormOptions(3), nn::BatchNormOptions(3).momentum(std::nullopt).affine(false),
        nn::BatchNormOptions(3).track_running_stats(false)}) {
    nn::BatchNorm2d stock(options);
    sw::SyncBatchNorm ours(std::dynamic_pointer_cast<sw::SyncBatchNormImpl>(
        sw::SyncBatchNorm(options, group)->clone()));
    stock->to(groups.device(), torch::kDouble);
    ours->to(groups.device(), torch::kDouble);
    for (const int64_t dim : {0, 2, 3, -1}) {
      stock->train(dim >= 0);
      ours->train(dim >= 0);
      const Tensor whole = (random_tensor({2, 3, 3, 5}, dim + 1) + 1e3)
                               .contiguous(at::MemoryFormat::ChannelsLast)
                               .requires_grad_();
      const Tensor weights = random_tensor(whole.sizes(), 9);
      const Tensor expected = stock(whole);
      (expected * weights).mean().backward();

      const Tensor x = sw::split_to(whole.detach(), dim, group).requires_grad_();
      const Tensor y = ours(x);
      EXPECT_CLOSE(y, sw::split_to(expected.detach(), dim, group));
      EXPECT_TRUE(y.numel() == 0 || y.is_contiguous(at::MemoryFormat::ChannelsLast));
      sw::mean((y * sw::split_to(weights, dim, group)).sum(), y.numel(), group).backward();
      const int copies = GetParam() == "tensor" ? 1 : groups.data().size();
      EXPECT_CLOSE(x.grad() / copies, sw::split_to(whole.grad(), dim, group));
    }
    sw::sync_gradients(ours, groups);
    for (const auto& item : stock->named_parameters()) {
      EXPECT_CLOSE(ours->named_parameters()[item.key()].grad(), item->grad());
    }
    for (const auto& item : stock->named_buffers()) {
      EXPECT_CLOSE(ours->named_buffers()[item.key()], *item);
    }
  }
}

TEST(SyncBatchNormInFloat32, FirstAndSecondDerivativesAreRightInBothFormats) {
  const sw::Placement rows = {{2, sw::Partition::even(70, world().size()), world()}};
  for (int round = 0; round < 4; ++round) {
    const auto format =
        round % 2 == 0 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
    const auto gradient_of = [&](auto norm, const Tensor& x, const Tensor& weights) {
      norm->to(x.device(), x.scalar_type());
      const Tensor loss = (norm(x).tanh() * weights).sum();
      const Tensor first = torch::autograd::grad({loss}, {x}, {}, true, round >= 2)[0];
      return round < 2 ? first : torch::autograd::grad({first.square().sum()}, {x})[0];
    };
    const Tensor whole = (random_tensor({2, 19, 70, 213}, round) + 3).contiguous(format);
    const Tensor weights = random_tensor(whole.sizes(), 9);
    const Tensor expected = gradient_of(nn::BatchNorm2d(19), whole.requires_grad_(), weights);
    const Tensor found = gradient_of(sw::SyncBatchNorm(19, world()),
                                     sw::local_part(whole, rows).to(torch::kFloat).requires_grad_(),
                                     sw::local_part(weights, rows).to(torch::kFloat));
    // One rank runs the stock kernel, which has its own rounding.
    EXPECT_CLOSE(found.to(torch::kDouble), sw::local_part(expected, rows),
                 world().size() > 1 ? 5e-5 : 1e-2)
        << round;
  }
}

TEST_P(SyncBatchNorm, BadInputIsNamed) {
  sw::SyncBatchNorm norm(3, group);
  EXPECT_THAT(error_of<sw::Error>([&] { norm(torch::ones({2, 4})); }), Mentions("[N, 3", "[2, 4]"));
  EXPECT_THAT(error_of<sw::Error>([&] { norm(torch::ones({rank == 0 ? 1 : 0, 3})); }),
              Mentions("more than one value"));
}

TEST_P(SyncBatchNorm, ABatchThatIsEmptyOnEveryRankActsAsInTheStockLayer) {
  nn::BatchNorm2d stock(2);
  sw::SyncBatchNorm ours(2, group);
  const Tensor x = torch::zeros({0, 2, 3, 3});
  stock(x).sum().backward();
  const Tensor y = ours(x);
  EXPECT_SAME(y, x);
  y.sum().backward();
  EXPECT_SAME(ours->weight.grad(), stock->weight.grad());
  for (const auto& item : stock->named_buffers())
    EXPECT_SAME(ours->named_buffers()[item.key()], *item);
}

TEST(SyncBatchNormWithPeers, SumsOfMillionsOfFloatsStayAccurate) {
  // One rank runs the stock kernel, which has its own rounding.
  const double tolerance = world().size() > 1 ? 1e-6 : 1e-2;
  const int64_t samples = 500'000;
  const auto options = doubles().dtype(torch::kFloat);
  const Tensor sample = torch::tensor({0.1, 0.7, 1.3, 2.9}, options).view({1, 2, 2});
  const int64_t mine = sw::Partition::even(samples, world().size()).size(world().rank());
  sw::SyncBatchNorm norm(nn::BatchNormOptions(2).momentum(1.0), world());
  norm->to(options.device());
  const Tensor y = norm(sample.repeat({mine, 1, 1}));
  sw::mean(y.sum(), y.numel(), world()).backward();
  EXPECT_CLOSE(norm->running_mean, torch::tensor({0.4, 2.1}, options), tolerance);
  EXPECT_CLOSE(norm->running_var, torch::tensor({0.09, 0.64}, options), 2 * tolerance);
  EXPECT_CLOSE(norm->bias.grad(), torch::tensor({0.5, 0.5}, options), tolerance);
}

}  // namespace
