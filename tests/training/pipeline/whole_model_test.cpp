// The calls that take a whole model, on a model that is divided into stages.

#include <fstream>

#include "support/shared_folder.h"
#include "support/warnings.h"
#include "training/pipeline/staged_model.h"

namespace {

class PipelineModel : public testing::Test {
 protected:
  static std::shared_ptr<StagedModel> make(const sw::ProcessGroupManager& over, uint64_t seed = 1) {
    torch::manual_seed(seed);
    auto model = std::make_shared<StagedModel>(StagedOptions{}, &over);
    model->to(over.device(), torch::kDouble);
    return model;
  }
  std::shared_ptr<StagedModel> make_divided(uint64_t seed = 1) const {
    auto model = make(groups, seed);
    const sw::Pipeline divides(model, model->layers(), groups);
    return model;
  }
  void expect_same_state(const std::shared_ptr<StagedModel>& divided,
                         const std::shared_ptr<StagedModel>& whole) const {
    const auto state = sw::full_state(divided, groups);
    const auto expected = sw::full_state(whole, alone);
    ASSERT_EQ(state.keys(), expected.keys());
    for (const auto& item : expected) EXPECT_CLOSE(state[item.key()], *item) << item.key();
  }

  const sw::ProcessGroupManager groups = all_stages();
  const sw::ProcessGroupManager alone = sw::ProcessGroupManager::alone({}, groups.device());
  const int stages = groups.pipeline().size();
  const bool is_last = groups.pipeline().rank() + 1 == stages;
};

TEST_F(PipelineModel, AStageHoldsOnlyItsOwnTensors) {
  const auto model = make_divided();
  const auto parameters = model->named_parameters();
  const bool is_first = groups.pipeline().rank() == 0;
  EXPECT_EQ(parameters["tokens.weight"].storage().nbytes() > 0, is_first || is_last);
  EXPECT_EQ(model->offset.storage().nbytes() > 0, is_first);
  EXPECT_EQ(sw::all_reduce(values(parameters["up1.weight"].numel()), world()).item<int>(), 30);
  if (stages == 1) return;
  EXPECT_THAT(sw::summary(model, groups),
              Mentions(c10::str("on stage 0 and ", stages - 1), "[5, 6]"));
  if (is_first) return;
  model->to(torch::kFloat);
  EXPECT_EQ(model->offset.numel(), 0);
}

TEST_F(PipelineModel, TheLayoutOrElseTheCostsDivideTheLayers) {
  std::vector<int64_t> expected(stages, 1);
  expected[0] = 6 - stages;
  std::vector<double> costs(5, 9);
  std::fill_n(costs.begin(), expected[0], 1);
  EXPECT_EQ(sw::layers_by_stage(costs, groups), expected);
  sw::Layout layout = groups.layout();
  layout.pipeline_layers = expected;
  const sw::ProcessGroupManager given(layout);
  const auto model = make(given);
  EXPECT_EQ(sw::Pipeline(model, model->layers(), given).layers_by_stage(), expected);
  EXPECT_THAT(error_of<sw::ConfigError>([&] { sw::layers_by_stage({1, 1}, given); }),
              Mentions("`pipeline_layers` adds up to 5", "has 2 layers"));
}

TEST_F(PipelineModel, SyncMakesTiedCopiesAgreeAndADriftIsNamed) {
  const auto model = make_divided(world().rank());
  if (stages > 1) {
    EXPECT_THAT(error_of<sw::MismatchError>([&] { sw::check_replicas(model, groups); }),
                Mentions(c10::str("`tokens.weight` on rank ", stages - 1, " differs from rank 0")));
    const SharedFolder folder;
    const Warnings warnings;
    sw::save(folder.path(), model, groups);
    EXPECT_THAT(warnings.text, Mentions("others differ from it: `tokens.weight`"));
  }
  sw::sync_parameters(model, groups);
  EXPECT_NO_THROW(sw::check_replicas(model, groups));
}

TEST_F(PipelineModel, AFileOfOneProcessFillsStagesThatWereBuiltWithoutValues) {
  const SharedFolder folder;
  const auto whole = make(alone);
  if (world().rank() == 0) sw::save(folder.path(), whole, alone);
  sw::barrier(world());
  for (const bool int8 : {false, true}) {
    const auto model = [&] {
      const sw::SkipInit skip;
      return make_divided(2);
    }();
    if (int8) {
      for (const auto& one : {model, whole}) sw::quantize(one, {"up0", "down2"});
    }
    sw::load(folder.path(), model, groups);
    expect_same_state(model, whole);
  }
}

TEST_F(PipelineModel, AStageReadsOnlyItsOwnWeights) {
  const auto bytes_read = [] {
    std::string key;
    int64_t bytes = 0;
    std::ifstream("/proc/thread-self/io") >> key >> bytes;
    return bytes;
  };
  StagedModel model({.hidden = 50'000}, &groups);
  const sw::Pipeline pipeline(model, model.layers(), groups);
  const SharedFolder folder;
  sw::save(folder.path(), model, groups);
  int64_t held = 0;
  for (const Tensor& parameter : sw::parameters(model)) held += parameter.numel() * 4;
  const int64_t before = bytes_read();
  sw::load(folder.path(), model, groups);
  EXPECT_THAT(bytes_read() - before,
              testing::AllOf(testing::Ge(held), testing::Lt(held + 500'000)));
}

TEST_F(PipelineModel, AdaptersAreSavedLoadedAndMerged) {
  const auto adapt = [](const std::shared_ptr<StagedModel>& model, uint64_t seed) {
    sw::add_lora(model, {{"up0", 2}, {"down2", 3}});
    torch::manual_seed(seed);
    sw::initialize(sw::lora_adapters(model),
                   [](const std::string&, const Tensor& whole) { whole.normal_(); });
    return model;
  };
  const auto whole = adapt(make(alone), 3);
  const auto model = adapt(make_divided(), 4);
  const SharedFolder folder;
  sw::save(folder.path(), sw::lora_adapters(adapt(make_divided(), 3)), groups);
  sw::load(folder.path(), sw::lora_adapters(model), groups);
  expect_same_state(model, whole);
  for (const auto& one : {model, whole}) sw::merge_lora(one);
  expect_same_state(model, whole);
}

TEST_F(PipelineModel, VerifyStepPassesARightPipelineAndNamesWhatIsWrongInAnother) {
  const StagedStep step(3, 7, 1);
  bool is_wrong = false;
  const auto run_step = [&](StagedModel& model, const sw::ProcessGroupManager& over) {
    auto layers = model.layers();
    // A layer that works from its rank's place, and so depends on the layout.
    const auto scale = [&](Tensors in, const sw::MicroBatch&) {
      const double factor = is_wrong ? over.pipeline().size() : 1;
      for (const int i : {0, 2}) in[i] = in[i] * factor - in[i].detach() * (factor - 1);
      return in;
    };
    layers.insert(layers.begin() + 2, {{}, scale});
    return sw::Pipeline(model, layers, over)
        .forward_backward(step.share_of(over.data()), step.count);
  };
  const auto make_model = [](const sw::ProcessGroupManager& over) { return make(over); };
  const auto report = sw::verify_step(make_model, run_step, groups);
  EXPECT_TRUE(report.ok()) << report;
  EXPECT_EQ(report.compared, 20);
  if (stages == 1) return;
  is_wrong = true;
  const std::string text = sw::verify_step(make_model, run_step, groups).str();
  EXPECT_THAT(text, Mentions("up0.weight", c10::str(stages, " times too large")));
  EXPECT_THAT(text, testing::Not(Mentions("up1.weight")));
  EXPECT_THAT(error_of<sw::Error>([&] { sw::verify(make_model, run_step, groups); }),
              Mentions("call verify_step"));
}

}  // namespace
