#include "support/ranks.h"

namespace {

namespace nn = torch::nn;

enum class Mistake {
  None,
  NoCopy,
  SecondSum,
  WrongGather,
  UnsharedNorm,
  BiasOnEachRank,
  Undeclared,
  PlainMean,
  GatherOverData
};

/// A norm on sequence shards, and a column and row pair written by hand.
struct Handmade : nn::Module, sw::Sharded {
  Handmade(const sw::ProcessGroupManager& groups, Mistake mistake)
      : mistake(mistake),
        tensor(groups.tensor()),
        data(groups.data()),
        hidden(sw::Partition::even(9, tensor.size())) {
    const nn::LayerNorm stock(std::vector<int64_t>{4});
    norm = register_module("norm",
                           sw::SharedWeights<nn::LayerNorm>(
                               stock, mistake == Mistake::UnsharedNorm ? sw::Group() : tensor));
    up = register_parameter("up", sw::local_part(torch::randn({9, 4}), {{0, hidden, tensor}}));
    down = register_parameter("down", sw::local_part(torch::randn({4, 9}), {{1, hidden, tensor}}));
    bias = register_parameter("bias", torch::zeros({4}));
  }

  std::map<std::string, sw::Placement> placements() const override {
    if (mistake == Mistake::Undeclared) return {};
    return {{"up", {{0, hidden, tensor}}}, {"down", {{1, hidden, tensor}}}};
  }

  Tensor loss() {
    Tensor x = sw::split_to(torch::randn({5, 7, 4}).to(up.options()), 0, data);
    x = norm(sw::split_to(x, 1, tensor));
    x = mistake == Mistake::WrongGather ? sw::all_gather_with_grad(x, 1, tensor)
                                        : sw::gather_from(x, 1, tensor);
    if (mistake != Mistake::NoCopy) x = sw::copy_to(x, tensor);
    x = torch::linear(torch::linear(x, up).tanh(), down);
    if (mistake == Mistake::BiasOnEachRank) x = x + bias;
    x = mistake == Mistake::SecondSum ? sw::all_reduce_with_grad(x, tensor)
                                      : sw::reduce_from(x, tensor);
    if (mistake != Mistake::BiasOnEachRank) x = x + bias;
    if (mistake == Mistake::GatherOverData) return sw::gather_from(x, 0, data).square().mean();
    return mistake == Mistake::PlainMean ? x.square().mean()
                                         : sw::mean(x.square().sum(), x.numel(), data);
  }

  Mistake mistake;
  sw::Group tensor, data;
  sw::Partition hidden;
  sw::SharedWeights<nn::LayerNorm> norm{nullptr};
  Tensor up, down, bias;
};

sw::VerifyReport verify(Mistake mistake, const sw::ProcessGroupManager& groups,
                        at::ScalarType dtype = torch::kDouble) {
  return sw::verify(
      [&](const sw::ProcessGroupManager& over) {
        auto model = std::make_shared<Handmade>(over, mistake);
        model->to(over.device(), dtype);
        return model;
      },
      [](const auto& model, const sw::ProcessGroupManager&) { return model->loss(); }, groups);
}

std::map<std::string, std::string> problems(const sw::VerifyReport& report) {
  std::map<std::string, std::string> all;
  for (const auto& finding : report.findings) all[finding.name] = finding.problem;
  return all;
}

TEST(Verify, PassesARightModelAndLeavesTheGeneratorAlone) {
  for (const auto dtype : {torch::kDouble, torch::kFloat, torch::kBFloat16}) {
    torch::manual_seed(world().rank());
    const auto report = verify(Mistake::None, shared_groups(), dtype);
    EXPECT_TRUE(report.ok()) << report;
    EXPECT_EQ(report.compared, 5);
    const Tensor next = torch::randn({3});
    torch::manual_seed(world().rank());
    EXPECT_SAME(next, torch::randn({3}));
  }
}

TEST(Verify, TakesAHolderAndIgnoresTheRoundingOfAZeroGradient) {
  const auto report = sw::verify(
      [](const sw::ProcessGroupManager& over) {  // the norm cancels the bias before it
        nn::Sequential model(nn::Linear(3, 4), sw::SyncBatchNorm(4, over.data()), nn::Tanh());
        model->to(over.device());
        return model;
      },
      [](nn::Sequential& model, const sw::ProcessGroupManager& over) {
        const Tensor y =
            model->forward(sw::split_to(torch::randn({9, 3}).to(over.device()), 0, over.data()));
        return sw::mean(y.exp().sum(), y.numel(), over.data());
      },
      shared_groups());
  EXPECT_THAT(report.str(), Mentions("verify: ok"));
  EXPECT_THAT(report.too_small, testing::IsSubsetOf({"0.bias"}));
  EXPECT_EQ(report.compared + std::ssize(report.too_small), 4);
}

class PlantedMistake : public testing::TestWithParam<at::ScalarType> {
 protected:
  std::map<std::string, std::string> find(Mistake mistake) const {
    return problems(verify(mistake, shared_groups(), GetParam()));
  }
  template <typename Matcher>
  static auto Only(const std::vector<std::string>& names, const Matcher& matcher) {
    std::vector<testing::Matcher<std::pair<const std::string, std::string>>> each;
    each.reserve(names.size());
    for (const std::string& name : names) each.push_back(testing::Pair(name, matcher));
    return testing::UnorderedElementsAreArray(each);
  }

  const int size = shared_groups().tensor().size();
  const std::string twice = c10::str(size, " times too large: summed twice over tensor");
};
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(PlantedMistake);
INSTANTIATE_TEST_SUITE_P(In, PlantedMistake,
                         testing::ValuesIn(world().size() > 1
                                               ? std::vector{torch::kDouble, torch::kFloat}
                                               : std::vector<at::ScalarType>{}));

TEST_P(PlantedMistake, NoCopyTo) {
  EXPECT_THAT(find(Mistake::NoCopy), Only({"norm.weight", "norm.bias"}, Mentions("copy_to")));
}

TEST_P(PlantedMistake, ASecondSum) {
  EXPECT_THAT(find(Mistake::SecondSum),
              Only({"norm.weight", "norm.bias", "up", "down"}, Mentions(twice)));
}

TEST_P(PlantedMistake, TheWrongGather) {
  EXPECT_THAT(find(Mistake::WrongGather),
              Only({"norm.weight", "norm.bias"}, Mentions(twice, "gather_from")));
  const sw::ProcessGroupManager copies(test_layout());
  EXPECT_THAT(problems(verify(Mistake::GatherOverData, copies, GetParam())),
              Only({"norm.weight", "norm.bias", "up", "down", "bias"},
                   Mentions(c10::str(world().size(), " times too small"), "all_gather_with_grad")));
}

TEST_P(PlantedMistake, AnUnsharedNorm) {
  EXPECT_THAT(find(Mistake::UnsharedNorm),
              Only({"norm.weight", "norm.bias"},
                   Mentions("differs between ranks: needs copy_to or SharedWeights over tensor",
                            "sum is right")));
}

TEST_P(PlantedMistake, ARowBiasAddedOnEachRankEvenIfItStartsAtZero) {
  EXPECT_THAT(find(Mistake::BiasOnEachRank)["loss"],
              Mentions(c10::str("`bias` counts ", size, " times"), "after the sum"));
}

TEST_P(PlantedMistake, AnUndeclaredSplit) {
  EXPECT_THAT(find(Mistake::Undeclared),
              Only({"up"}, Mentions("[9, 4] in one process", "Sharded")));
}

TEST_P(PlantedMistake, APlainMeanOverUnequalBatches) {
  const sw::ProcessGroupManager copies(test_layout());
  EXPECT_THAT(verify(Mistake::PlainMean, copies, GetParam()).str(), Mentions("loss\n", "sw::mean"));
}

TEST_P(PlantedMistake, ATwinBuiltOnTheJobsGroups) {
  EXPECT_THAT(
      error_of<sw::Error>([] {
        sw::verify(
            [](const auto&) { return std::make_shared<Handmade>(shared_groups(), Mistake::None); },
            [](Handmade& model, const auto&) { return model.loss(); }, shared_groups());
      }),
      Mentions("only the manager that is passed in"));
}

/// A column and row pair with a running statistic of its input.
struct Pair : nn::Module {
  explicit Pair(const sw::ProcessGroupManager& over)
      : up(register_module("up", sw::ColumnParallelLinear(8, 32, over.tensor()))),
        down(register_module("down", sw::RowParallelLinear(32, 8, over.tensor()))),
        average(register_buffer("average", torch::zeros({8}))) {
    to(over.device());
  }
  Tensor loss(const sw::Group& batch, int64_t samples, const sw::Group& data) {
    const int64_t share = samples / batch.size();
    const Tensor x =
        torch::randn({samples, 8}).narrow(0, share * batch.rank(), share).to(average.device());
    if (tracks) average.lerp_(x.mean(0), 0.1);
    const Tensor y = down(up(x).tanh());
    return sw::mean(y.square().sum(), y.numel(), data);
  }

  sw::ColumnParallelLinear up;
  sw::RowParallelLinear down;
  Tensor average;
  bool tracks = false;
};

template <typename Prepare>
std::map<std::string, std::string> verify_pair(const sw::ProcessGroupManager& groups,
                                               const std::string& batch_group, Prepare prepare) {
  return problems(sw::verify(
      [&](const sw::ProcessGroupManager& over) {
        auto model = std::make_shared<Pair>(over);
        prepare(*model);
        return model;
      },
      [&](Pair& model, const auto& over) {
        return model.loss(over.group(batch_group), 12, over.data());
      },
      groups));
}

TEST_P(PlantedMistake, InitialValuesDrawnOnAShard) {
  const auto on_shards = [](Pair& model) { nn::init::normal_(model.up->weight, 0, 0.02); };
  EXPECT_THAT(verify_pair(shared_groups(), "data", on_shards),
              Only({"up.weight"}, Mentions("starts with other values", "sw::initialize")));
  const auto on_wholes = [](Pair& model) {
    sw::initialize(model, [](const std::string&, const Tensor& whole) { whole.normal_(0, 0.02); });
  };
  EXPECT_THAT(verify_pair(shared_groups(), "data", on_wholes), testing::IsEmpty());
}

TEST_P(PlantedMistake, ABufferUpdatedFromThisRanksSamples) {
  const sw::ProcessGroupManager copies(test_layout());
  EXPECT_THAT(verify_pair(copies, "data", [](Pair& model) { model.tracks = true; }),
              Only({"average"}, Mentions("after the forward pass", "whole batch")));
}

TEST_P(PlantedMistake, ABatchSplitOverTheWorld) {
  EXPECT_THAT(verify_pair(shared_groups(), "world", [](Pair&) {}),
              Only({"loss"}, Mentions("ranks of tensor got different batches", "`up`", "data()")));
}

TEST_P(PlantedMistake, BatchesThatDifferInShapeWithinOneCopyAreAnErrorOnAllRanks) {
  const sw::ProcessGroupManager groups(
      test_layout(shared_groups().data().size() > 1 ? "{tensor: 2}" : "{tensor: auto}"));
  const auto verify = [&] {
    sw::verify([](const sw::ProcessGroupManager& over) { return std::make_shared<Pair>(over); },
               [&](Pair& model, const auto& over) {
                 return model.loss(sw::Group(), over.world().rank() == 1 ? 1 : 2, over.data());
               },
               groups);
  };
  EXPECT_THAT(error_of<sw::Error>(verify), Mentions("different batches"));
}

TEST(VerifyAnyModel, ComputesWithoutTf32AndThenAllowsItAgain) {
  at::Context& context = at::globalContext();
  const auto allowed = [&] {
    return std::pair(context.allowTF32CuDNN(), context.allowTF32CuBLAS());
  };
  context.setAllowTF32CuBLAS(true);
  ASSERT_EQ(allowed(), std::pair(true, true));
  const auto report = sw::verify([](const auto&) { return nn::Linear(2, 1); },
                                 [&](nn::Linear& model, const auto&) {
                                   EXPECT_EQ(allowed(), std::pair(false, false));
                                   return model(torch::ones({2})).sum();
                                 },
                                 shared_groups());
  EXPECT_TRUE(report.ok()) << report;
  EXPECT_EQ(allowed(), std::pair(true, true));
  EXPECT_NE(context.float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL),
            at::Float32Precision::TF32);
  context.setAllowTF32CuBLAS(false);
}

}  // namespace
