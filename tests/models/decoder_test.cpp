// families_test.py compares the decoder with transformers. These tests compare it with itself: on
// other layouts, and through the cache.

#include <random>

#include "models/tiny_decoders.h"
#include "support/shared_folder.h"

namespace {

TEST(Decoder, AnyConfigTrainsAndLoadsAsInOneProcess) {
  std::mt19937 random(world().size());
  const auto all = all_tensor_ranks();
  const SharedFolder folder;
  for (int round = 0; round < 6; ++round) {
    SCOPED_TRACE(round);
    const models::Config config = random_config(random);
    const models::ModelOptions options{torch::kDouble, round == 5, random() % 2 == 0,
                                       random() % 2 == 0, 0.2 * static_cast<double>(random() % 2)};
    const auto& groups = round % 3 == 2 ? shared_groups() : all;
    const Tensor ids = torch::tensor(some_ids(21, round)).view({3, 7});
    const Tensor targets = ids.roll(1, 1).masked_fill(ids % 3 == 0, -100);
    const auto report = sw::verify(
        [&](const sw::ProcessGroupManager& over) { return seeded_model(config, over, options); },
        [&](models::CausalLM& model, const auto&) { return model->loss(ids, targets); }, groups);
    EXPECT_TRUE(report.ok()) << report.str();
    if (round % 2 == 0) continue;

    const auto clipped_step = [&](const sw::ProcessGroupManager& over) {
      models::CausalLM model = seeded_model(config, over, options);
      model->loss(ids, targets).backward();
      sw::sync_gradients(model, over);
      sw::clip_grad_norm(model, over, 0.01);
      torch::optim::SGD(sw::parameters(model), 1).step();
      return model;
    };
    sw::save(folder.path(), clipped_step(groups), groups);
    const models::CausalLM loaded = seeded_model(config, one_process(), options);
    sw::load(folder.path(), loaded, one_process());
    const auto expected = clipped_step(one_process())->named_parameters();
    for (const auto& item : loaded->named_parameters())
      EXPECT_CLOSE(*item, expected[item.key()]) << item.key();
    sw::barrier(world());
  }
}

TEST(Decoder, NoRankIsIdleInAttention) {
  const auto model = seeded_model(tiny_llama(), all_tensor_ranks());
  const auto& attention = model->blocks->ptr<models::BlockImpl>(0)->attention;
  EXPECT_EQ(attention->heads.queries, sw::Partition::even(9, world().size()).size(world().rank()));
  EXPECT_EQ(attention->out->weight.size(1), 4 * attention->heads.queries);
}

TEST(Decoder, RaggedPassesThroughTheCacheGiveTheForwardLogits) {
  std::mt19937 random(7 + world().size());
  const auto groups = all_tensor_ranks();
  for (int round = 0; round < 6; ++round) {
    SCOPED_TRACE(round);
    const auto dtype = round == 0 ? torch::kDouble : torch::kFloat;
    auto model =
        seeded_model(random_config(random), groups, {dtype, round % 3 == 2, round % 2 == 1});
    models::KvCache cache = model->make_cache(3, 280);
    // The first pass has more tokens than one chunk.
    for (const auto& counts : {Ids{1, round < 2 ? 270 : 3, 33}, {1, 1, 1}, {2, 0, 5}, {0, 0, 0}}) {
      const Tensor logits = model->decode(
          {some_ids(counts[0], 1), some_ids(counts[1], 2), some_ids(counts[2], 3)}, cache);
      for (int64_t i = 0; i < 3; ++i) {
        const Tensor expected =
            counts[i] > 0 ? last_logits(model, cache.tokens(i)) : torch::zeros_like(logits[i]);
        EXPECT_CLOSE(logits[i], expected, round == 0 ? 1e-10 : 1e-4) << "sequence " << i;
      }
      cache.truncate(2, cache.length(2) - 1);
    }
    EXPECT_EQ(cache.length(0), 4);
  }
}

TEST(Decoder, SixteenBitWeightsDecodeWithFloat32Rows) {
  for (const auto dtype : {torch::kBFloat16, torch::kHalf}) {
    const auto model = seeded_model(tiny_llama(), shared_groups(), {dtype});
    models::KvCache cache = model->make_cache(1, 30);
    model->decode({some_ids(20, 1)}, cache);
    const Tensor logits = model->decode({{5}}, cache)[0];
    auto widened = seeded_model(tiny_llama(), shared_groups(), {dtype});
    widened->to(torch::kFloat);
    EXPECT_CLOSE(logits, last_logits(widened, cache.tokens(0)), logits.is_cpu() ? 1e-5 : 0.05);
  }
}

TEST(Decoder, LongRopeChangesWithTheLengthAndNotWithTheCapacity) {
  models::Config config = tiny_llama();
  auto plain = seeded_model(config, shared_groups());
  config.rope = {.width = 4,
                 .type = models::RopeType::LongRope,
                 .original_context = 4,
                 .short_factors = {1, 1},
                 .long_factors = {2, 2}};
  auto model = seeded_model(config, shared_groups());
  config.rope = {.width = 4, .type = models::RopeType::Linear, .factor = 2};
  auto stretched = seeded_model(config, shared_groups());
  models::KvCache cache = model->make_cache(2, 16);
  const auto check = [&](const Ids& ids) {
    const Tensor logits = model->decode({ids, cache.length(1) < 4 ? Ids{9} : Ids{}}, cache)[0];
    EXPECT_CLOSE(logits, last_logits(cache.length(0) > 4 ? stretched : plain, cache.tokens(0)),
                 1e-5);
    EXPECT_CLOSE(logits, last_logits(model, cache.tokens(0)), 1e-5);
  };
  for (const Ids& ids : {Ids{1, 2, 3}, {4}, {5}, {6}}) check(ids);
  cache.truncate(0, 2);
  check({7});
}

TEST(Decoder, BadArgumentsAreNamedAndLeaveTheCacheAlone) {
  const auto model = seeded_model(tiny_llama(), shared_groups());
  models::KvCache cache = model->make_cache(2, 3);
  model->decode({{1, 2}, {}}, cache);
  const auto refusal = [](const auto& call) { return error_of<sw::Error>(call); };
  EXPECT_THAT(refusal([&] { model->decode({{1}}, cache); }), Mentions("2 sequences", "1 lists"));
  EXPECT_THAT(refusal([&] { model->decode({{1, 2}, {}}, cache); }),
              Mentions("4 tokens", "capacity is 3"));
  EXPECT_THAT(refusal([&] { model->decode({{1}, {53}}, cache); }), Mentions("token 53"));
  EXPECT_THAT(
      refusal([&] { seeded_model(tiny_llama(), shared_groups())->decode({{1}, {1}}, cache); }),
      Mentions("another model"));
  EXPECT_THAT(refusal([&] { cache.truncate(0, 3); }), Mentions("has 2 tokens"));
  EXPECT_THAT(refusal([&] { model->make_cache(1, 301); }), Mentions("context of 300"));
  EXPECT_THAT(cache.tokens(0), testing::ElementsAre(1, 2));
}

}  // namespace
