#include "support/ranks.h"

namespace {

class Clipping : public testing::Test {
 protected:
  /// A split weight and bias, a replicated bias, a tied layer and a sparse gradient.
  Clipping() {
    model.register_module("up", up);
    model.register_module("down", down);
    model.register_module("again", up);
    table = model.register_parameter("table", torch::zeros({4, 2}));
    model.to(groups.device(), torch::kDouble);
  }

  /// Gives the model its parts of some whole gradients, and returns those in one vector.
  Tensor set_gradients() {
    const std::vector<Tensor> whole = {random_tensor({3, 2}, 1), random_tensor({3}, 2),
                                       random_tensor({2, 3}, 3), random_tensor({2}, 4),
                                       random_tensor({4, 2}, 5)};
    up->weight.mutable_grad() = sw::local_part(whole[0], up->placements()["weight"]);
    up->bias.mutable_grad() = sw::local_part(whole[1], up->placements()["bias"]);
    down->weight.mutable_grad() = sw::local_part(whole[2], down->placements()["weight"]);
    down->bias.mutable_grad() = whole[3].clone();
    table.mutable_grad() = whole[4].to_sparse(1);
    return torch::nn::utils::parameters_to_vector(whole);
  }

  const sw::ProcessGroupManager& groups = shared_groups();
  torch::nn::Module model;
  sw::ColumnParallelLinear up{2, 3, groups.tensor()};
  sw::RowParallelLinear down{3, 2, groups.tensor()};
  Tensor table;
};

TEST_F(Clipping, EachValueCountsOnceForAnyP) {
  for (const double p : {0.5, 1.0, 2.0, 3.5, 40.0, std::numeric_limits<double>::infinity()}) {
    const auto norm = set_gradients().norm(p).item<double>();
    EXPECT_NEAR(sw::clip_grad_norm(model, groups, 1e6, p), norm, 1e-10) << p;
    EXPECT_NEAR(sw::clip_grad_norm(model, groups, 0.25, p), norm, 1e-10) << p;
    EXPECT_NEAR(sw::clip_grad_norm(model, groups, 1e6, p), 0.25 * norm / (norm + 1e-6), 1e-10) << p;
  }
}

TEST_F(Clipping, ShardsOfThreeAndFourWithAReplicaOfTwelveGiveThirteen) {
  up->bias.mutable_grad() = sw::local_part(values({3, 0, 4}), up->placements()["bias"]);
  down->bias.mutable_grad() = values({12, 0});
  EXPECT_NEAR(sw::clip_grad_norm(model, groups, 100), 13, 1e-12);
}

TEST_F(Clipping, OneRanksOverflowReachesAllAndScalesNothing) {
  for (const Tensor& parameter : {up->weight, down->bias}) {
    for (const double p : {2.0, std::numeric_limits<double>::infinity()}) {
      set_gradients();
      if (world().rank() == world().size() - 1) parameter.grad().fill_(INFINITY);
      EXPECT_FALSE(std::isfinite(sw::clip_grad_norm(model, groups, 0.1, p)));
      EXPECT_SAME(table.grad().to_dense(), random_tensor({4, 2}, 5));
    }
  }
}

TEST_F(Clipping, HalfGradientsDoNotOverflowTheNorm) {
  model.to(torch::kHalf);
  down->bias.mutable_grad() = values({60000, 60000}).to(torch::kHalf);
  EXPECT_NEAR(sw::clip_grad_norm(model, groups, 1e9), 60000 * std::sqrt(2.0), 0.1);
}

TEST_F(Clipping, NoGradientsAndBadArguments) {
  EXPECT_EQ(sw::clip_grad_norm(model, groups, 1), 0);
  EXPECT_THROW(sw::clip_grad_norm(model, groups, -1), sw::Error);
  EXPECT_THROW(sw::clip_grad_norm(model, groups, 1, 0), sw::Error);
}

TEST(LongNorms, TensOfMillionsOfValuesGiveTheFloat64Norm) {
  const int64_t rows = 20'011;
  const int64_t width = 1001;
  const sw::SkipInit skip;
  sw::Embedding table(rows, width, shared_groups().tensor());
  const Tensor row = random_tensor({width}, 1) * 1e-3;
  for (const auto dtype : {torch::kFloat, torch::kBFloat16}) {
    table->weight.mutable_grad().reset();
    table->to(shared_groups().device(), dtype);
    table->weight.mutable_grad() = row.to(dtype).repeat({table->weight.size(0), 1});
    for (const double p : {1.0, 2.0}) {
      const double exact =
          row.to(dtype).to(torch::kDouble).norm(p).item<double>() * std::pow(rows, 1 / p);
      EXPECT_NEAR(sw::clip_grad_norm(table, shared_groups(), 1e9, p) / exact, 1, 1e-6);
    }
  }
}

using Stages = OnEachGroup;
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Stages);
INSTANTIATE_ON(Stages, std::vector<std::string>(world().size() > 1 ? 1 : 0, "tensor"));

TEST_P(Stages, RanksThatHoldDifferentModelsGetAnError) {
  const auto& groups = shared_groups();
  torch::nn::Module stage;
  const Tensor weight = stage.register_parameter(rank == 0 ? "encoder" : "decoder", values({1}));
  weight.mutable_grad() = values({1});
  const auto names_both = Mentions("`encoder`", "`decoder`", "the same model");
  EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::clip_grad_norm(stage, groups, 1); }),
              names_both);
  EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::full_state(stage, groups); }), names_both);
  EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::full_gradients(stage, groups); }), names_both);

  torch::nn::Module alike;
  alike.register_parameter("weight", values({1})).mutable_grad() = values({1 + rank});
  EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::clip_grad_norm(alike, groups, 1); }),
              Mentions("different gradients", "'tensor'"));
  const sw::ProcessGroupManager copies(test_layout());
  EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::clip_grad_norm(alike, copies, 1); }),
              Mentions("different gradients", "'data'", "sync_gradients"));
}

}  // namespace
