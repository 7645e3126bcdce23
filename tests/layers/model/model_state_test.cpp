#include "support/ranks.h"

namespace {

/// A user's own module: a table split on two dimensions, and a stock child that it splits too.
struct Tiles : torch::nn::Module, sw::Sharded {
  Tiles(const sw::Group& rows, const sw::Group& columns)
      : placement{{0, sw::Partition::even(3, rows.size()), rows},
                  {-1, sw::Partition::even(5, columns.size()), columns}},
        table(register_parameter("table", sw::local_part(torch::randn({3, 5}), placement))),
        norm(register_module("norm", torch::nn::BatchNorm1d(4))),
        lookup(register_module("lookup", torch::nn::Embedding(3, 2))) {
    lookup->weight.set_data(sw::local_part(lookup->weight, {placement[0]}));
  }
  std::map<std::string, sw::Placement> placements() const override {
    auto all = extra;
    all.insert({{"table", placement}, {"lookup.weight", {placement[0]}}});
    return all;
  }

  sw::Placement placement;
  std::map<std::string, sw::Placement> extra;
  Tensor table;
  torch::nn::BatchNorm1d norm;
  torch::nn::Embedding lookup;
};

struct Model : torch::nn::Module {
  Model(const sw::ProcessGroupManager& groups, uint64_t seed) {
    torch::manual_seed(seed);
    up = register_module("up", sw::ColumnParallelLinear(4, 7, groups.tensor()));
    down = register_module("down", sw::RowParallelLinear(7, 4, groups.tensor()));
    tiles = register_module("tiles", std::make_shared<Tiles>(groups.tensor(), groups.group("h")));
    register_module("again", up);
    tiles->norm->running_mean.normal_();
    tiles->norm->num_batches_tracked.fill_(static_cast<int64_t>(seed));
    to(groups.device());
  }

  sw::ColumnParallelLinear up{nullptr};
  sw::RowParallelLinear down{nullptr};
  std::shared_ptr<Tiles> tiles;
};

std::vector<std::string> layouts() {
  std::vector<std::string> all = {"{tensor: auto, axes: {h: 1}}", "{axes: {h: 1}}",
                                  "{tensor: 1, model: auto, axes: {h: 1}}"};
  if (world().size() == 4)
    all.insert(all.end(), {"{tensor: 2, axes: {h: 2}}", "{tensor: 2, axes: {h: 1}}"});
  return all;
}

const sw::ProcessGroupManager& alone() {
  static const auto groups = sw::ProcessGroupManager::alone(test_layout("{axes: {h: 1}}"));
  return groups;
}

TEST(ModelState, FullStateIsTheOneProcessState) {
  const Model twin(alone(), 1);
  auto expected = twin.named_parameters();
  expected.update(twin.named_buffers());
  for (const auto& layout : layouts()) {
    const sw::ProcessGroupManager groups(test_layout(layout));
    const Model model(groups, 1);
    const auto state = sw::full_state(model, groups);
    EXPECT_THAT(state.keys(), testing::UnorderedElementsAreArray(expected.keys()));
    for (const auto& item : expected) EXPECT_SAME(state[item.key()], item.value()) << item.key();
    EXPECT_FALSE(state["down.bias"].is_alias_of(model.down->bias));
  }
}

TEST(ModelState, SyncGivesReplicasTheFirstValuesInPlace) {
  for (const auto& layout : layouts()) {
    SCOPED_TRACE(layout);
    const sw::ProcessGroupManager groups(test_layout(layout));
    const Model model(groups, 10 + world().rank());
    const auto before = sw::parameters(model);
    const void* memory = model.down->bias.data_ptr();
    sw::sync_parameters(model, groups);
    const Tensor noise = torch::rand({1});

    // A shard's first replica is the rank with the same place in the split groups, and 0 elsewhere.
    const int tensor_rank = groups.tensor().rank();
    const int tile_rank = tensor_rank + groups.tensor().size() * groups.group("h").rank();
    const Model first(groups, 10);
    EXPECT_SAME(model.down->bias, first.down->bias);
    EXPECT_SAME(model.tiles->norm->running_mean, first.tiles->norm->running_mean);
    EXPECT_EQ(model.tiles->norm->num_batches_tracked.item<int64_t>(), 10);
    EXPECT_SAME(model.up->weight, Model(groups, 10 + tensor_rank).up->weight);
    EXPECT_SAME(model.tiles->table, Model(groups, 10 + tile_rank).tiles->table);
    EXPECT_EQ(model.down->bias.data_ptr(), memory);
    EXPECT_TRUE(before[0].is_same(model.up->weight));

    const Model first_of_this_copy(groups, 10 + groups.model().ranks().front());
    EXPECT_SAME(noise, torch::rand({1}));
  }
}

TEST(ModelState, ParametersListsATiedTensorOnce) {
  const auto model = std::make_shared<Model>(alone(), 1);
  EXPECT_EQ(model->parameters().size(), 10U);
  EXPECT_EQ(sw::parameters(model).size(), 8U);
  EXPECT_THROW(sw::parameters(torch::nn::Linear(nullptr)), sw::Error);
}

TEST(ModelState, FullGradientsFillsInShardsWithoutOne) {
  const sw::ProcessGroupManager groups(test_layout(layouts()[0]));
  const Model model(groups, 1);
  if (world().rank() == 0) model.up->bias.sum().backward();
  const auto gradients = sw::full_gradients(model, groups);
  EXPECT_THAT(gradients.keys(), testing::ElementsAre("up.bias", "again.bias"));
  EXPECT_SAME(gradients["up.bias"],
              (torch::arange(7) < model.up->partition().size(0)).to(torch::kFloat));
}

TEST(ModelState, SummaryGivesShapesPlacementsAndBytes) {
  const sw::ColumnParallelLinear layer(2, 12, world());
  const int rows = 12 / world().size();
  EXPECT_THAT(sw::summary(layer, shared_groups()),
              Mentions("weight  [12, 2]", c10::str("[", rows, ", 2]"),
                       world().size() == 1 ? "replicated" : "dim 0 over world",
                       c10::str("holds ", 12 * rows, " of 144 bytes")));
}

TEST(ModelState, WrongPlacementsAreNamed) {
  const auto error_with = [](const std::string& name, const sw::Placement& placement) {
    Tiles tiles(world(), sw::Group());
    tiles.extra[name] = placement;
    return error_of<sw::ConfigError>([&] { sw::summary(tiles, shared_groups()); });
  };
  const sw::Split fits = {0, sw::Partition::even(4, 1), sw::Group()};
  EXPECT_THAT(error_with("tabel", {}), Mentions("`tabel`", "no parameter"));
  EXPECT_THAT(error_with("norm.weight", {{0, sw::Partition::even(9, 1), sw::Group()}}),
              Mentions("`norm.weight`", "[4]", "[9]"));
  EXPECT_THAT(error_with("norm.weight", {{0, sw::Partition::even(9, 1), sw::Group()}, fits}),
              Mentions("split twice", "[9]", "[4]"));
}

using Drift = OnEachGroup;
WITH_PEERS(Drift);

TEST_P(Drift, IsNamedOnEveryRank) {
  const auto& groups = shared_groups();
  torch::manual_seed(0);
  sw::RowParallelLinear layer(8, 3, groups.tensor());
  layer->bias.detach()[0] = NAN;  // equal on all ranks, so no drift
  EXPECT_NO_THROW(sw::check_replicas(layer, groups));
  const int last = world().size() - 1;
  if (world().rank() == last) layer->bias.detach()[1] += 0.25;
  EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::check_replicas(layer, groups, 0.2); }),
              Mentions(c10::str("parameter `bias` on rank ", last,
                                " differs from rank 0's by up to 0.25")));
  EXPECT_NO_THROW(sw::check_replicas(layer, groups, 0.3));
  sw::sync_parameters(layer, groups);
  EXPECT_NO_THROW(sw::check_replicas(layer, groups));
}

using DifferentModels = OnEachGroup;
WITH_PEERS(DifferentModels);

TEST_P(DifferentModels, SyncNamesTheFirstDifference) {
  const sw::ProcessGroupManager& groups = shared_groups();
  torch::nn::Sequential model(torch::nn::Linear(2, 2));
  if (world().rank() == 1) model->push_back(torch::nn::Linear(2, 3));
  EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::sync_parameters(model, groups); }),
              Mentions("sync_parameters", "`1.weight` float32 [3, 2]", "no more tensors"));
}

}  // namespace
