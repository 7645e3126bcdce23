// The decoder with its context split, and with experts, beside the same model in one process.

#include "models/tiny_decoders.h"
#include "support/draws.h"
#include "support/shared_folder.h"

namespace {

/// Gives each prime factor of the job's size to an axis. The first goes to `context` in even
/// rounds.
std::string some_layout(Draws& draw, int round) {
  std::array<int, 4> sizes = {1, 1, 1, 1};
  for (int left = world().size(), factor = 2; left > 1; ++factor) {
    for (; left % factor == 0; left /= factor)
      sizes.at(round % 2 == 0 && sizes[0] == 1 ? 0 : draw.between(0, 3)) *= factor;
  }
  return c10::str("{axes: {context: ", sizes[0], "}, tensor: ", sizes[1], ", data: ", sizes[2],
                  ", pipeline: ", sizes[3], ", zero: ", draw.between(0, 3),
                  ", pipeline_schedule: ", draw.coin() ? "1f1b" : "zero_bubble",
                  ", groups: {both: [tensor, context]}}");
}

struct Round {
  explicit Round(int index) {
    Draws draw(100 * world().size() + index);
    std::mt19937 random(draw.between(0, 1000));
    layout = some_layout(draw, index);
    config = random_config(random);
    config.blocks = 4;
    if (!config.windows.empty()) config.windows = {3, 0, 0, 2};
    options = {torch::kDouble, index % 4 == 3, draw.coin(), draw.coin(), 0, "context"};
    config.gated = config.gated || options.int8;  // PEFT's names are those of a real Llama
    config.experts.reset();
    if (index % 3 == 2) return;
    config.experts = some_experts(random);
    options.expert_group = std::array{"tensor", "context", "both"}[draw.between(0, 2)];
    if (draw.coin()) options.balancing_weight = 0.7;
  }

  models::CausalLM model(const sw::ProcessGroupManager& groups) const {
    models::CausalLM made = seeded_model(config, groups, options);
    if (options.int8) sw::add_lora(made, models::adapter_plan(config, {.rank = 2}));
    made->to(torch::kDouble);  // the adapters too
    return made;
  }
  sw::ProcessGroupManager alone() const {
    return sw::ProcessGroupManager::alone(test_layout(layout), doubles().device());
  }

  std::string layout;
  models::Config config;
  models::ModelOptions options;
};

/// The last row ends in padding.
models::TokenBatch padded_batch(int64_t rows, int64_t length) {
  const Tensor ids = torch::tensor(some_ids(rows * length, length)).view({rows, length});
  Tensor targets = ids.roll(1, 1).masked_fill(ids % 3 == 0, -100);
  targets[-1].slice(0, 3).fill_(-100);
  return {ids, targets};
}

TEST(SplitSample, AnyConfigTrainsClipsAndResumesAsInOneProcess) {
  const SharedFolder folder;
  // One batch has fewer tokens than there are ranks.
  const std::vector batches = {padded_batch(3, 11), padded_batch(1, 1), padded_batch(2, 5)};
  for (int index = 0; index < 8; ++index) {
    Round round(index);
    round.options.dropout = index % 4 < 2 ? 0.2 : 0;
    SCOPED_TRACE(
        c10::str(index, ": ", round.layout, ", experts over ", round.options.expert_group));
    const sw::ProcessGroupManager groups(test_layout(round.layout));
    const auto step = [&](models::CausalLM& model, const auto&) {
      if (groups.pipeline().size() > 1 || index % 3 == 0) return model->forward_backward(batches);
      Tensor loss = model->loss(batches[0].ids, batches[0].targets);
      loss.backward();
      return loss;
    };
    const auto report =
        sw::verify_step([&](const auto& over) { return round.model(over); }, step, groups);
    EXPECT_TRUE(report.ok()) << report;

    const auto clipped_step = [&](const sw::ProcessGroupManager& over) {
      models::CausalLM model = round.model(over);
      step(model, over);
      sw::sync_gradients(model, over);
      sw::clip_grad_norm(model, over, 0.01);
      torch::optim::SGD(sw::parameters(model), 1).step();
      return model;
    };
    sw::save(folder.path(), clipped_step(groups), groups);
    const models::CausalLM loaded = round.model(round.alone());
    sw::load(folder.path(), loaded, round.alone());
    const auto expected = clipped_step(round.alone())->named_parameters();
    for (const auto& item : loaded->named_parameters())
      EXPECT_CLOSE(*item, expected[item.key()]) << item.key();
    sw::barrier(world());
  }
}

TEST(SplitSample, AnyConfigGivesTheLogitsAndTokensOfOneProcess) {
  const auto [ids, targets] = padded_batch(3, 9);
  for (int index = 8; index < 12; ++index) {
    const Round round(index);
    SCOPED_TRACE(
        c10::str(index, ": ", round.layout, ", experts over ", round.options.expert_group));
    const sw::ProcessGroupManager groups(test_layout(round.layout));
    auto model = round.model(groups);
    auto twin = round.model(round.alone());
    const torch::NoGradGuard no_grad;
    EXPECT_CLOSE(model->loss(ids, targets), twin->loss(ids, targets));
    EXPECT_CLOSE(sw::all_gather(model(ids), -1, groups.tensor()), twin(ids));
    const std::vector prompts = {some_ids(7, 1), some_ids(2, 2)};
    const models::Sampling sampling{.max_new_tokens = 4, .temperature = 1};
    EXPECT_EQ(models::generate(model, prompts, sampling),
              models::generate(twin, prompts, sampling));
  }
}

models::Config with_experts() {
  models::Config config = tiny_llama();
  config.experts = {.count = 5, .per_token = 2, .hidden = 6, .balancing_weight = 0.5};
  return config;
}

TEST(SplitSample, PaddingAndEvaluationLeaveTheBalancingLossAlone) {
  auto model = seeded_model(with_experts(), shared_groups(), {torch::kDouble});
  const auto [ids, targets] = padded_batch(1, 9);
  const Tensor trained = model->loss(ids, targets);
  EXPECT_CLOSE(trained, model->loss(ids.slice(1, 0, 3), targets.slice(1, 0, 3)));
  model->eval();
  EXPECT_GT((trained - model->loss(ids, targets)).item<double>(), 0.5);
}

TEST(SplitSample, ARankHoldsOnlyItsOwnExperts) {
  const auto model = seeded_model(with_experts(), all_tensor_ranks());
  const int64_t own = sw::Partition::even(5, world().size()).size(world().rank());
  const auto& mixture = model->blocks->ptr<models::BlockImpl>(0)->mixture;
  EXPECT_THAT(mixture->up->weight.sizes(), testing::ElementsAre(own * 2 * 6, 14));
  EXPECT_THAT(mixture->down->weight.sizes(), testing::ElementsAre(own * 14, 6));
}

TEST(SplitSample, GroupsAndOptionsThatCannotServeAreNamed) {
  const auto refusal = [](const models::Config& config, const models::ModelOptions& options) {
    const sw::ProcessGroupManager groups(test_layout("{axes: {other: 1}}"));
    return error_of<sw::ConfigError>([&] { models::CausalLM(config, groups, options); });
  };
  EXPECT_THAT(refusal(tiny_llama(), {.context_group = "context"}), Mentions("context", "other"));
  EXPECT_THAT(refusal(tiny_llama(), {.expert_group = "other"}), Mentions("no experts"));
  EXPECT_THAT(refusal(tiny_llama(), {.balancing_weight = 1}), Mentions("no experts"));
  EXPECT_THAT(refusal(with_experts(), {.balancing_weight = -1}), Mentions("0 or more"));
  if (world().size() == 1) return;
  EXPECT_THAT(refusal(tiny_llama(), {.context_group = "world"}), Mentions("includes `data`"));
  EXPECT_THAT(refusal(with_experts(), {.expert_group = "data"}), Mentions("expert group 'data'"));
}

}  // namespace
