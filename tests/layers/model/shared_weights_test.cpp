#include "support/ranks.h"
#include "support/warnings.h"

namespace {

namespace nn = torch::nn;

struct ScaleImpl : nn::Cloneable<ScaleImpl> {
  ScaleImpl() { ScaleImpl::reset(); }
  void reset() override { weight = register_parameter("weight", values({1, 1})); }
  Tensor forward(const Tensor& x) { return x * weight; }
  Tensor weight;
};
TORCH_MODULE(Scale);

class Shared : public OnEachGroup {
 protected:
  /// The gradient after a pass over this rank's rows, of which there may be none.
  template <typename Module>
  Tensor gradient_of(Module&& module) const {
    module->forward(sw::split_to(values({{1, 2}, {3, 4}}), 0, group)).sum().backward();
    return module->parameters().at(0).grad();
  }
};
ON_EACH(Shared);

TEST_P(Shared, GradientsAreSummedAsTheyArrive) {
  sw::SharedWeights<Scale> scale(Scale(), group);
  EXPECT_SAME(gradient_of(scale), values({4, 6}));
  EXPECT_SAME(gradient_of(scale), values({8, 12}));
  EXPECT_THAT(scale->named_parameters().keys(), testing::ElementsAre("weight"));
}

struct DropsItsGradient : torch::autograd::Function<DropsItsGradient> {
  static Tensor forward(torch::autograd::AutogradContext*, const Tensor& x) { return x.clone(); }
  static std::vector<Tensor> backward(torch::autograd::AutogradContext*,
                                      const std::vector<Tensor>&) {
    return {Tensor()};
  }
};

TEST_P(Shared, ARankWhoseGradientIsUndefinedGetsTheOthersSum) {
  sw::SharedWeights<Scale> scale(Scale(), group);
  for (int passes = 1; passes <= 2; ++passes) {
    (rank == 0 ? scale->weight * 3 : DropsItsGradient::apply(scale->weight)).sum().backward();
    EXPECT_SAME(scale->weight.grad(), values({3, 3}) * passes);
  }
}

TEST(ShareWeights, EachParameterIsSummedOverTheRanksThatHoldItsShard) {
  const auto& groups = shared_groups();
  sw::ColumnParallelLinear column(1, 4, groups.tensor());
  nn::ModuleList model(column, Scale());
  model->to(groups.device(), torch::kDouble);
  sw::share_weights(model, groups.world());
  sw::share_weights(model, groups.tensor());  // which adds nothing
  for (const Tensor& parameter : model->parameters()) parameter.sum().backward();
  const auto expect_sums = [&](int copies) {
    EXPECT_SAME(column->weight.grad(), torch::full_like(column->weight, copies));
    EXPECT_SAME(model->parameters().back().grad(),
                values({1, 1}) * copies * groups.tensor().size());
  };
  expect_sums(groups.data().size());
  sw::sync_gradients(model, groups);
  expect_sums(1);
}

TEST_P(Shared, AveragingOverDataLeavesTheOneProcessGradient) {
  for (const bool uses_ddp : {false, true}) {
    sw::SharedWeights<Scale> scale(Scale(), group);
    std::optional<sw::DistributedDataParallel> ddp;
    if (uses_ddp) ddp.emplace(scale, shared_groups());
    for (int passes = 1; passes <= 3; ++passes) {
      const Tensor y = scale(sw::split_to(values({{1, 2}, {3, 4}}), 0, group));
      sw::mean(y.sum(), sw::StepCount{1}, group).backward();
      if (passes == 1 && !uses_ddp) continue;
      if (!uses_ddp) sw::sync_gradients(scale, shared_groups());
      EXPECT_SAME(scale->weight.grad(), values({4, 6}) * passes);
    }
  }
}

TEST(SharedWeights, AHalfGradientWhoseMeanOverDataFitsDoesNotOverflow) {
  const sw::ProcessGroupManager groups(test_layout());
  sw::SharedWeights<Scale> scale(Scale(), groups.world());
  scale->to(torch::kHalf);
  const sw::DistributedDataParallel ddp(scale, groups);
  const Tensor large = values({60000, 60000}).to(torch::kHalf);
  scale(large).backward(torch::ones_like(large));
  EXPECT_SAME(scale->weight.grad(), large);
}

TEST_P(Shared, FrozenCastAndClonedModulesStillSum) {
  Scale frozen;
  frozen->weight.set_requires_grad(false);
  sw::SharedWeights<Scale> scale(frozen, group);
  EXPECT_FALSE(scale->weight.requires_grad());
  scale->weight.set_requires_grad(true);
  const nn::Sequential parent(scale);
  const auto copy = std::dynamic_pointer_cast<nn::SequentialImpl>(parent->clone());
  scale->to(torch::kFloat);
  EXPECT_SAME(gradient_of(scale), values({4, 6}).to(torch::kFloat));
  EXPECT_SAME(gradient_of(copy), values({4, 6}));
}

struct ParentImpl : nn::Cloneable<ParentImpl> {
  explicit ParentImpl(const sw::Group& group) : group(group) { ParentImpl::reset(); }
  void reset() override {
    scale = register_module("scale", sw::SharedWeights<Scale>(Scale(), group));
  }
  Tensor forward(const Tensor& x) { return scale(x); }
  sw::Group group;
  sw::SharedWeights<Scale> scale{nullptr};
};

TEST_P(Shared, AParentsCloneSumsOnce) {
  EXPECT_SAME(gradient_of(std::dynamic_pointer_cast<ParentImpl>(ParentImpl(group).clone())),
              values({4, 6}));
}

TEST_P(Shared, NoTensorIsSummedTwice) {
  const Scale inner;
  const sw::SharedWeights<Scale> once(inner, group);
  const sw::SharedWeights<Scale> again(inner, group);
  EXPECT_SAME(gradient_of(sw::SharedWeights<nn::Sequential>(nn::Sequential(once), group)),
              values({4, 6}));
}

TEST_P(Shared, SparseGradientsAreSummed) {
  sw::SharedWeights<nn::Embedding> table(nn::Embedding(nn::EmbeddingOptions(3, 1).sparse(true)),
                                         group);
  table->to(doubles().device(), torch::kDouble);
  table(sw::split_to(values({2, 0, 2}).to(torch::kLong), 0, group)).sum().backward();
  EXPECT_TRUE(table->weight.grad().is_sparse());
  EXPECT_SAME(table->weight.grad().to_dense(), values({{1}, {0}, {2}}));
}

TEST_P(Shared, SyncGivesTheFirstRanksValues) {
  sw::SharedWeights<Scale> scale(Scale(), group);
  scale->weight.detach().fill_(rank + 5);
  scale->sync();
  EXPECT_SAME(scale->weight, values({5, 5}));
}

// The weight is multiplied by 1 or 2 along one axis, and by the same number along the other.
TEST(SharedOverAxes, OnlyTheAxesThatWereNamedAreSummed) {
  const int side = world().size() == 4 ? 2 : 1;
  const sw::ProcessGroupManager groups(
      test_layout(c10::str("{axes: {h: auto, w: ", side, "}, groups: {both: [h, w]}}")));
  const sw::Group& h = groups.group("h");
  const auto gradient_over = [&](const std::vector<std::string>& names) {
    Scale scale;
    for (const auto& name : names) sw::SharedWeights<Scale>{scale, groups.group(name)};
    scale(values({1, 1}) * (h.rank() + 1)).sum().backward();
    return scale->weight.grad()[0].item<int>();
  };
  const int along_h = h.size() * (h.size() + 1) / 2;
  EXPECT_EQ(gradient_over({"h"}), along_h);  // on 2 x 2 ranks: 3, not 6
  EXPECT_EQ(gradient_over({"h", "w"}), along_h * side);
  EXPECT_EQ(gradient_over({"h", "both", "w"}), along_h * side);
}

using SharedWithPeers = OnEachGroup;
WITH_PEERS(SharedWithPeers);

TEST_P(SharedWithPeers, ModulesThatMixPositionsGetAWarning) {
  const auto warning_for = [&](auto module) {
    Warnings warnings;
    const sw::SharedWeights<nn::Sequential> shared{nn::Sequential(module), group};
    return warnings.text;
  };
  EXPECT_THAT(warning_for(nn::BatchNorm2d(2)), Mentions("SyncBatchNorm"));
  EXPECT_THAT(warning_for(nn::GroupNorm(1, 2)), Mentions("GroupNorm"));
  EXPECT_THAT(warning_for(nn::Conv2d(2, 2, 3)), Mentions("overlap"));
  EXPECT_EQ(warning_for(nn::Conv2d(nn::Conv2dOptions(2, 2, 3).stride(3))), "");
  EXPECT_EQ(warning_for(sw::SyncBatchNorm(2, group)), "");
  EXPECT_THAT(
      error_of<sw::ConfigError>([&] { warning_for(sw::ColumnParallelLinear(2, 4, group)); }),
      Mentions("`0.weight` is split over"));
}

}  // namespace
