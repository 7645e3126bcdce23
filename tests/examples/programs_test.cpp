// Whole training programs, watched from outside.

#include "support/errors.h"
#include "support/process.h"

namespace {

/// Runs an example on its own layout and on one rank, which must agree, and checks that it learns.
void check_example(const std::string& name, int ranks, const std::string& alone) {
  const auto losses_of = [&](int count, const std::string& layout) {
    const auto outcome =
        run(launched(count, {program(name), layout}), {{"CUDA_VISIBLE_DEVICES", ""}});
    EXPECT_EQ(outcome.code, 0) << outcome.output;
    EXPECT_THAT(outcome.output, Mentions("verify: ok"));
    return numbers_after(outcome.output, "loss ");
  };
  const Scratch folder;
  const auto losses = losses_of(ranks, SHARDWISE_SOURCE_DIR "/configs/" + name + ".yaml");
  ASSERT_EQ(losses.size(), 5U);
  EXPECT_LT(losses.back(), losses.front() / 2);
  EXPECT_THAT(losses, testing::Pointwise(testing::DoubleNear(1e-3),
                                         losses_of(1, folder.write("alone.yaml", alone))));
}

TEST(Examples, Contrastive) { check_example("contrastive", 3, "parallel: {}"); }

TEST(Examples, Tiles) {
  check_example("tiles", 8,
                "parallel: {axes: {h: 1, w: 1}, groups: {spatial: [h, w], batch: [data, h, w]}}");
}

TEST(Examples, PipelineLearnsAlikeOnAnyStages) {
  const Scratch folder;
  const auto losses_of = [&](int ranks, const std::string& sizes) {
    const auto outcome =
        run(launched(ranks, {program("pipeline"), folder.write("a.yaml", "parallel: " + sizes)}),
            {{"CUDA_VISIBLE_DEVICES", ""}});
    EXPECT_EQ(outcome.code, 0) << outcome.output;
    return numbers_after(outcome.output, "loss ");
  };
  const auto losses = losses_of(4, "{pipeline: 2, pipeline_schedule: zero_bubble}");
  ASSERT_EQ(losses.size(), 6U);
  EXPECT_LT(losses.back(), losses.front() / 2);
  EXPECT_THAT(losses, testing::Pointwise(testing::DoubleNear(1e-4), losses_of(1, "{}")));
}

TEST(Examples, SplitSamplesLearnAlikeOnAnyRanks) {
  for (const char* name : {"context", "convolution", "experts"}) {
    const auto losses_of = [&](int ranks) {
      const auto outcome = run(launched(ranks, {program(name)}), {{"CUDA_VISIBLE_DEVICES", ""}});
      EXPECT_EQ(outcome.code, 0) << outcome.output;
      return numbers_after(outcome.output, "loss ");
    };
    const auto losses = losses_of(3);
    ASSERT_EQ(losses.size(), 6U) << name;
    EXPECT_LT(losses.back(), losses.front() / 2) << name;
    EXPECT_THAT(losses, testing::Pointwise(testing::DoubleNear(1e-4), losses_of(1))) << name;
  }
}

}  // namespace
