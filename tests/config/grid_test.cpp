#include "config/grid.h"

#include "shardwise/errors.h"
#include "support/errors.h"

namespace {

using shardwise::Layout;
using shardwise::detail::Grid;
using testing::ElementsAre;

Grid grid_of(const std::string& yaml, int ranks) {
  return {Layout::from_yaml("parallel: " + yaml), ranks};
}

std::vector<size_t> data_model_tensor(const std::string& yaml, int ranks) {
  const Grid grid = grid_of(yaml, ranks);
  return {grid.members("data", 0).size(), grid.members("model", 0).size(),
          grid.members("tensor", 0).size()};
}

TEST(Grid, SizesHaveDefaults) {
  EXPECT_THAT(data_model_tensor("{}", 6), ElementsAre(6, 1, 1));
  EXPECT_THAT(data_model_tensor("{tensor: 2}", 6), ElementsAre(3, 2, 2));
  EXPECT_THAT(data_model_tensor("{tensor: auto}", 6), ElementsAre(1, 6, 6));
  EXPECT_THAT(data_model_tensor("{model: 3}", 6), ElementsAre(2, 3, 3));
  EXPECT_THAT(data_model_tensor("{data: 2, model: auto}", 6), ElementsAre(2, 3, 3));
  EXPECT_THAT(data_model_tensor("{model: auto, tensor: 2}", 6), ElementsAre(1, 6, 2));
  EXPECT_THAT(data_model_tensor("{model: 4, axes: {h: 2}}", 8), ElementsAre(2, 4, 2));
  EXPECT_THAT(data_model_tensor("{axes: {h: 2}}", 8), ElementsAre(4, 2, 1));
  EXPECT_THAT(data_model_tensor("{data: 2, axes: {h: auto}}", 8), ElementsAre(2, 4, 1));
}

TEST(Grid, RanksRunFastestAlongTensor) {
  const Grid grid = grid_of("{data: 2, model: 4, tensor: 2}", 8);
  EXPECT_THAT(grid.members("tensor", 5), ElementsAre(4, 5));
  EXPECT_THAT(grid.members("model", 5), ElementsAre(4, 5, 6, 7));
  EXPECT_THAT(grid.members("data", 5), ElementsAre(1, 5));
  EXPECT_THAT(grid.members(Grid::kRest, 5), ElementsAre(5, 7));
}

TEST(Grid, StagesArePartOfTheModelAndJustInsideData) {
  EXPECT_THAT(data_model_tensor("{pipeline: 3}", 6), ElementsAre(2, 3, 1));
  EXPECT_THAT(data_model_tensor("{model: 6, pipeline: 3}", 6), ElementsAre(1, 6, 2));
  EXPECT_EQ(grid_of("{tensor: 2, pipeline: auto}", 6).stages(), 3);
  const Grid grid = grid_of("{model: 8, tensor: 2, pipeline: 2, groups: {g: [Pipeline]}}", 16);
  EXPECT_THAT(grid.members("pipeline", 11), ElementsAre(11, 15));
  EXPECT_THAT(grid.members("g", 11), ElementsAre(11, 15));
  EXPECT_THAT(grid.members(Grid::kRest, 11), ElementsAre(9, 11));
  EXPECT_THROW(grid_of("{pipeline: auto, pipeline_layers: [1, 1]}", 3), shardwise::ConfigError);
  EXPECT_THROW(grid_of("{pipeline: auto}", 65), shardwise::ConfigError);
}

TEST(Grid, AnAxisMayBeCalledPipelineInALayoutWithoutThatKey) {
  const Grid grid = grid_of("{axes: {pipeline: 2}}", 2);
  EXPECT_THAT(grid.members("pipeline", 0), ElementsAre(0, 1));
  EXPECT_EQ(grid.stages(), 1);
  EXPECT_THROW(grid_of("{pipeline: 1, axes: {pipeline: 2}}", 2), shardwise::ConfigError);
}

TEST(Grid, NamedGroupsAreUnionsOfAxes) {
  const Grid grid =
      grid_of("{tensor: 2, axes: {h: 2, w: 2}, groups: {s: [w, h], batch: [Data, h]}}", 16);
  EXPECT_THAT(grid.members("w", 11), ElementsAre(11, 15));
  EXPECT_THAT(grid.members("s", 11), ElementsAre(9, 11, 13, 15));
  EXPECT_THAT(grid.members("batch", 11), ElementsAre(1, 3, 9, 11));
  EXPECT_EQ(grid.all_groups("s").size(), 4U);
}

TEST(Grid, SizesThatDoNotFitGiveBothNumbers) {
  const auto refusal = [](const Layout& layout, int ranks) {
    return error_of<shardwise::ConfigError>([&] { Grid{layout, ranks}; });
  };
  EXPECT_THAT(refusal({.data = 2, .tensor = 2}, 8), Mentions("needs 4 ranks", "are 8"));
  EXPECT_THAT(refusal({.tensor = 2}, 1), Mentions("2 ranks", "is 1", "shardwise run -n 2"));
  EXPECT_THAT(refusal({.model = 6, .tensor = 4}, 6), Mentions("`model` is 6", "is 4"));
  EXPECT_THAT(refusal({.tensor = 0}, 6), Mentions("`tensor` is 0"));
}

}  // namespace
