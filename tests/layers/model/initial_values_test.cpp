#include "support/ranks.h"
#include "support/warnings.h"

namespace {

namespace nn = torch::nn;

/// Fused, tied, uneven and replicated parameters.
struct Mixed : nn::Module {
  explicit Mixed(const sw::Group& group) {
    const auto table = register_module("table", sw::Embedding(19, 5, group));
    register_module("up", sw::ColumnParallelLinear(
                              sw::ColumnParallelLinearOptions(5, 21).segments({2, 1}), group));
    register_module("down", sw::RowParallelLinear(13, 5, group));
    register_module("head", sw::ColumnParallelLinear(5, 19, group))->tie_weight(table);
    to(doubles().device());
  }
};

void fill(const std::string& name, const Tensor& whole) {
  if (name == "table.weight") nn::init::normal_(whole, 0, 0.02);
  if (name == "up.weight") nn::init::xavier_uniform_(whole);  // it depends on the whole shape
  if (name == "down.weight") nn::init::orthogonal_(whole);
  if (name == "up.bias") whole.mul_(2);
}

TEST(Initialize, GivesTheOneProcessValuesAndRngState) {
  torch::manual_seed(0);
  Mixed twin{sw::Group()};
  twin.to(torch::kCPU);
  for (const auto& item : twin.named_parameters()) fill(item.key(), item->detach());
  const Tensor next = torch::rand({1});

  torch::manual_seed(0);
  const Mixed model(world());
  std::vector<std::string> names;
  sw::initialize(model, [&](const std::string& name, const Tensor& whole) {
    names.push_back(name);
    fill(name, whole);
  });
  EXPECT_SAME(torch::rand({1}), next);
  EXPECT_THAT(names, testing::ElementsAre("table.weight", "up.weight", "up.bias", "down.weight",
                                          "down.bias", "head.bias"));
  const auto state = sw::full_state(model, shared_groups());
  for (const auto& item : twin.named_parameters())
    EXPECT_SAME(state[item.key()].cpu(), *item) << item.key();
  Warnings warnings;
  sw::sync_parameters(model, shared_groups());
  EXPECT_EQ(warnings.text, "");
}

TEST(Initialize, FillsASkippedLayerAndRefusesAnotherShape) {
  const sw::SkipInit skip;
  const sw::ColumnParallelLinear layer(3, 9, world());
  sw::initialize(layer, [](const std::string&, const Tensor&) {});
  EXPECT_FALSE(layer->is_filled());
  sw::initialize(layer, [](const std::string&, const Tensor& whole) { whole.fill_(1); });
  EXPECT_TRUE(layer->is_filled());
  const auto resize = [](const std::string&, const Tensor& whole) { whole.resize_({2}); };
  EXPECT_THAT(error_of<sw::Error>([&] { sw::initialize(layer, resize); }),
              Mentions("`weight` from [9, 3] to [2]"));
}

TEST(SyncParameters, WarnsOfEqualRandomShardsButNotOfEqualConstants) {
  const auto warning_after = [](const auto& init) {
    torch::manual_seed(0);
    const sw::RowParallelLinear layer(31, 16, world());
    init(layer->weight.detach());
    Warnings warnings;
    sw::sync_parameters(layer, shared_groups());
    return warnings.text;
  };
  EXPECT_EQ(warning_after([](const Tensor& shard) { shard.fill_(1); }), "");
  const std::string text = warning_after([](const Tensor& shard) { shard.normal_(); });
  EXPECT_EQ(text.empty(), world().size() == 1);
  if (world().size() > 1) {
    EXPECT_THAT(text, Mentions("`weight`", "sw::initialize"));
  }
}

}  // namespace
