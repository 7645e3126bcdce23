// The promise for checkpoints: a change of layout in the middle of a training changes nothing.

#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "support/shared_folder.h"
#include "training/checkpoint/checkpoint_model.h"

namespace {

namespace optim = torch::optim;
using Make = std::function<std::unique_ptr<optim::Optimizer>(
    const std::vector<optim::OptimizerParamGroup>&)>;

template <typename Optimizer, typename Options>
Make maker(Options options) {
  return [=](const auto& groups) { return std::make_unique<Optimizer>(groups, options); };
}

// A large eps: the norm cancels some gradients, whose rounding a small one would make into steps.
const std::vector<Make> kOptimizers = {
    maker<sw::AdamW>(optim::AdamWOptions(0.05).eps(1e-3)),
    maker<optim::SGD>(optim::SGDOptions(0.05).momentum(0.9).nesterov(true)),
    maker<optim::Adam>(optim::AdamOptions(0.05).amsgrad(true).eps(1e-3)),
    maker<optim::AdamW>(optim::AdamWOptions(0.05).betas({0.8, 0.9}).eps(1e-3)),
    maker<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5).centered(true).eps(1e-3)),
    maker<optim::Adagrad>(optim::AdagradOptions(0.05).lr_decay(0.1).eps(1e-3)),
    maker<optim::SGD>(optim::SGDOptions(0.05))};

struct Training {
  Training(const sw::ProcessGroupManager& groups, const Make& make)
      : groups(groups), model(groups) {
    const auto all = sw::parameters(model);
    optimizer =
        make({std::vector(all.begin(), all.begin() + 3), std::vector(all.begin() + 3, all.end())});
    optimizer->param_groups()[1].options().set_lr(0.02);
  }
  void train(int steps) { model.train_for(steps, *optimizer, groups); }

  sw::ProcessGroupManager groups;
  CheckpointModel model;
  std::unique_ptr<optim::Optimizer> optimizer;
};

/// Every layout of the first `ranks` ranks; none on the other ranks.
void add_layouts(int ranks, const std::filesystem::path& store_folder,
                 std::vector<std::optional<sw::ProcessGroupManager>>& layouts) {
  for (int data = 1; data <= ranks; ++data) {
    for (int tensor = 1; data * tensor <= ranks; ++tensor) {
      if (ranks % (data * tensor) != 0 || (data * tensor == 1 && ranks > 1)) continue;
      layouts.emplace_back();
      if (world().rank() >= ranks) continue;
      const auto store = c10::make_intrusive<c10d::FileStore>(
          store_folder / c10::str("store", layouts.size()), -1);
      layouts.back().emplace(
          test_layout(c10::str("{data: ", data, ", tensor: ", tensor, ", axes: {h: auto}}")), store,
          world().rank(), ranks);
    }
  }
}

TEST(Resume, ThreeStepsOnOneLayoutAndThreeOnAnotherAreSixInOneProcess) {
  const SharedFolder folder;
  std::vector<std::optional<sw::ProcessGroupManager>> layouts;
  for (int ranks = 1; ranks <= world().size(); ++ranks) add_layouts(ranks, folder.path(), layouts);
  const auto alone =
      sw::ProcessGroupManager::alone(test_layout("{axes: {h: 1}}"), shared_groups().device());
  std::vector<torch::OrderedDict<std::string, Tensor>> expected;
  for (const Make& make : kOptimizers) {
    torch::manual_seed(0);
    Training straight(alone, make);
    straight.train(6);
    expected.push_back(sw::full_state(straight.model, alone));
  }

  // Every pair of layouts, with the optimizers in turn; and every optimizer, however few pairs.
  for (size_t turn = 0; turn < std::max(layouts.size(), kOptimizers.size()); ++turn) {
    const size_t kind = turn % kOptimizers.size();
    if (const auto& from = layouts[turn % layouts.size()]) {
      torch::manual_seed(0);
      Training before(*from, kOptimizers[kind]);
      before.train(3);
      sw::save(folder.path() / "saved", before.model, *before.optimizer, *from, {{"step", 3}});
    }
    sw::barrier(world());
    for (size_t to = 0; to < layouts.size(); ++to) {
      if (!layouts[to]) continue;
      SCOPED_TRACE(c10::str("optimizer ", kind, ", layouts ", turn % layouts.size(), " and ", to));
      torch::manual_seed(1);
      Training after(*layouts[to], kOptimizers[kind]);
      if (to % 2 == 1) after.train(1);  // so that there is state to replace
      EXPECT_EQ(sw::load(folder.path() / "saved", after.model, *after.optimizer, after.groups)
                    .at("step")
                    .toInt(),
                3);
      after.train(3);
      for (const auto& item : sw::full_state(after.model, after.groups))
        EXPECT_CLOSE(*item, expected[kind][item.key()]) << item.key();
    }
    sw::barrier(world());
  }
}

// tests/fixtures/checkpoint_v1 was saved on four ranks after three steps. Never save it anew.
TEST(Resume, FromTheFixtureOfVersionOne) {
  const sw::ProcessGroupManager groups(test_layout("{tensor: auto, axes: {h: 1}}"));
  torch::manual_seed(5);
  CheckpointModel model(groups);
  sw::AdamW optimizer(sw::parameters(model), optim::AdamWOptions(1));
  const auto values =
      sw::load(SHARDWISE_SOURCE_DIR "/tests/fixtures/checkpoint_v1", model, optimizer, groups);
  EXPECT_EQ(values.at("step").toInt(), 3);
  EXPECT_EQ(values.at("note").toStringRef(), "naïve");
  EXPECT_THAT(values.at("position").toIntVector(), testing::ElementsAre(1, 20));
  // The losses that the saving program went on to have.
  const auto later = values.at("later losses").toDoubleVector();
  ASSERT_EQ(later.size(), 3U);
  for (const double loss : later) {
    model.train_for(1, optimizer, groups);
    EXPECT_NEAR(model.loss().item<double>(), loss, 1e-10);
  }
}

}  // namespace
