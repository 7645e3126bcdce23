// The decoder on pipeline stages, beside the same model in one process.

#include "models/tiny_decoders.h"
#include "support/shared_folder.h"

namespace {

/// Each rank is a stage in odd rounds. In even ones, four ranks are two stages of two.
sw::ProcessGroupManager staged_groups(int round) {
  const bool has_pairs = round % 2 == 0 && world().size() == 4;
  return sw::ProcessGroupManager(test_layout(
      c10::str("{pipeline: auto, pipeline_schedule: ", round % 3 == 0 ? "1f1b" : "zero_bubble",
               !has_pairs       ? "}"
               : round % 4 == 0 ? ", tensor: 2}"
                                : ", data: 2, zero: 3}")));
}

models::Config deep_config(std::mt19937& random) {
  models::Config config = random_config(random);
  config.blocks = 4;
  if (!config.windows.empty()) config.windows = {3, 0, 0, 3};
  return config;
}

models::TokenBatch token_batch(int64_t rows, int64_t length) {
  const Tensor ids = torch::tensor(some_ids(rows * length, length)).view({rows, length});
  return {ids, ids.roll(1, 1).masked_fill(ids % 3 == 0, -100)};
}

TEST(DecoderStages, AnyConfigTrainsAsInOneProcess) {
  std::mt19937 random(world().size());
  const std::vector batches = {token_batch(3, 7), token_batch(1, 4), token_batch(2, 5)};
  for (int round = 0; round < 4; ++round) {
    SCOPED_TRACE(round);
    const auto groups = staged_groups(round);
    const models::Config config = deep_config(random);
    const models::ModelOptions options{torch::kDouble, false, random() % 2 == 0, random() % 2 == 0,
                                       round % 2 == 0 ? 0.2 : 0};
    const auto step = [&](models::CausalLM& model, const sw::ProcessGroupManager& over) {
      if (over.world().size() > 1 || options.dropout > 0) return model->forward_backward(batches);
      sw::StepCount all{0};
      for (const auto& batch : batches) all.count += batch.targets.ne(-100).sum().item<int64_t>();
      Tensor loss = values(0);
      for (const auto& [ids, targets] : batches) loss = loss + model->loss(ids, targets, all);
      loss.backward();
      return loss;
    };
    const auto report = sw::verify_step(
        [&](const sw::ProcessGroupManager& over) { return seeded_model(config, over, options); },
        step, groups);
    EXPECT_TRUE(report.ok()) << report;
  }
}

TEST(DecoderStages, EveryStageGetsTheLossTheLogitsAndTheTokens) {
  std::mt19937 random(world().size());
  for (int round = 0; round < 3; ++round) {
    SCOPED_TRACE(round);
    const auto groups = staged_groups(round);
    const models::Config config = deep_config(random);
    const models::ModelOptions options{torch::kDouble, /*int8=*/round == 1};
    auto model = seeded_model(config, groups, options);
    auto twin = seeded_model(config, one_process(), options);
    const torch::NoGradGuard no_grad;
    const auto [ids, targets] = token_batch(5, 110);
    const Tensor rng_state = at::detail::getDefaultCPUGenerator().get_state();
    EXPECT_CLOSE(model->loss(ids, targets), twin->loss(ids, targets));
    EXPECT_SAME(at::detail::getDefaultCPUGenerator().get_state(), rng_state);
    const auto whole = [&](const Tensor& logits) {
      return sw::all_gather(logits, -1, groups.tensor());
    };
    EXPECT_CLOSE(whole(model(ids.slice(1, 0, 5))), twin(ids.slice(1, 0, 5)));

    const std::vector prompts = {some_ids(270, 1), some_ids(2, 2), some_ids(9, 3)};
    const models::Sampling sampling{.max_new_tokens = 4, .temperature = 1};
    EXPECT_EQ(models::generate(model, prompts, sampling),
              models::generate(twin, prompts, sampling));
    const sw::GatheredWeights gathered(model);
    models::KvCache cache = model->make_cache(2, 9);
    EXPECT_CLOSE(whole(model->decode({{}, prompts[2]}, cache))[1], last_logits(twin, prompts[2]));
    EXPECT_EQ(sw::all_reduce(values(cache.bytes()), groups.pipeline()).item<int64_t>(),
              cache.bytes() / (model->end_block - model->first_block) * config.blocks);
  }
}

TEST(DecoderStages, TheHeadCountsInTheBalance) {
  models::Config config = tiny_llama();
  config.blocks = 9;
  config.vocabulary = 5000;
  const auto groups = staged_groups(1);
  const auto counts = models::blocks_by_stage(config, groups);
  EXPECT_EQ(counts.back(), world().size() > 1 ? 1 : 9);
  const models::CausalLM model(config, groups);
  for (int64_t depth = 0; depth < config.blocks; ++depth) {
    EXPECT_EQ(model->blocks->ptr<models::BlockImpl>(depth)->mlp->up->weight.numel() > 0,
              depth >= model->first_block && depth < model->end_block);
  }
}

TEST(DecoderStages, AnAdapterMovesBetweenStagesAndOneProcess) {
  models::Config config = tiny_llama();
  config.blocks = 4;
  const auto groups = staged_groups(0);
  auto model = seeded_model(config, groups, {torch::kDouble});
  sw::add_lora(model, models::adapter_plan(config, {.rank = 2}));
  sw::initialize(sw::lora_adapters(model),
                 [](const std::string&, const Tensor& whole) { whole.normal_(0, 0.1); });
  const SharedFolder folder;
  models::save_adapter(folder.path(), model, groups, "base");
  const auto [ids, targets] = token_batch(2, 6);
  for (const auto& over : {groups, one_process()}) {
    auto loaded = seeded_model(config, over, {torch::kDouble});
    models::load_adapter(folder.path(), loaded);
    EXPECT_CLOSE(loaded->loss(ids, targets), model->loss(ids, targets));
  }
}

class DecoderOnStages : public testing::TestWithParam<int> {};
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(DecoderOnStages);
INSTANTIATE_TEST_SUITE_P(Several, DecoderOnStages, testing::Range(0, world().size() > 1 ? 1 : 0));

TEST_P(DecoderOnStages, RefusesToTrainThroughLoss) {
  std::mt19937 random(1);
  auto model = seeded_model(deep_config(random), staged_groups(1), {.dropout = 0.1});
  const Tensor ids = token_batch(2, 6).ids;
  EXPECT_THAT(error_of<sw::Error>([&] { model->loss(ids); }), Mentions("dropout", "eval()"));
  model->eval();
  EXPECT_THAT(error_of<sw::Error>([&] { model->loss(ids).backward(); }),
              Mentions("call forward_backward"));
}

}  // namespace
