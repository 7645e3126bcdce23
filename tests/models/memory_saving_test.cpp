// The language models under ZeRO, and with adapters.

#include "models/tiny_decoders.h"
#include "support/shared_folder.h"

namespace {

TEST(MemorySaving, AdaptersOverInt8UnderZeroGiveTheOneProcessAnswers) {
  const Tensor ids = torch::stack({torch::tensor(some_ids(9, 0)), torch::tensor(some_ids(9, 1))});
  const SharedFolder folder;
  const std::string layout = world().size() == 4 ? "{tensor: 2, zero: 3}" : "{zero: 3}";
  const sw::ProcessGroupManager groups(test_layout(layout));
  for (const std::string family : {"llama", "phi3"}) {  // Phi-3 has one q/k/v layer in PEFT
    models::Config config = tiny_llama();
    config.family = family;
    const models::ModelOptions options{.dtype = at::kDouble,
                                       .int8 = family == "llama",
                                       .sequence_parallel = true,
                                       .recompute = true};
    const auto make = [&](const sw::ProcessGroupManager& over) {
      auto model = seeded_model(config, over, options);
      sw::add_lora(model, {{"blocks.*.attention.qkv", 2, 3}, {"blocks.1.mlp.*", 3}, {"head", 1}});
      return model;
    };
    const auto report =
        sw::verify(make, [&](auto& model, const auto&) { return model->loss(ids); }, groups);
    EXPECT_TRUE(report.ok()) << report;

    auto model = make(groups);
    sw::initialize(sw::lora_adapters(model),
                   [](const std::string&, const Tensor& values) { values.normal_(0, 0.3); });
    models::save_adapter(folder.path(), model, groups, "tiny");
    auto twin = seeded_model(config, one_process(), options);
    const Tensor before = twin->loss(ids);
    models::load_adapter(folder.path(), twin);
    EXPECT_CLOSE(model->loss(ids), twin->loss(ids));
    EXPECT_FALSE(is_close(before, twin->loss(ids), 1e-3));
    const std::vector<Ids> prompts = {some_ids(5, 0), some_ids(2, 1), some_ids(7, 2)};
    const auto texts = models::generate(model, prompts, {.max_new_tokens = 4});
    EXPECT_EQ(texts, models::generate(twin, prompts, {.max_new_tokens = 4}));
    auto cache = twin->make_cache(1, 9);
    EXPECT_CLOSE(twin->decode({prompts[0]}, cache)[0], last_logits(twin, prompts[0]), 1e-6);
    sw::merge_lora(model);
    EXPECT_CLOSE(model->loss(ids), twin->loss(ids), options.int8 ? 0.05 : 1e-10);
    sw::barrier(world());
  }
}

TEST(MemorySaving, AStepCountGivesTheMeanOverAllMicroBatches) {
  const sw::ProcessGroupManager groups(test_layout());
  auto model = seeded_model(tiny_llama(), groups, {.dtype = at::kDouble});
  const Tensor ids = torch::tensor(some_ids(18, 0)).view({3, 6});
  const Tensor targets = ids.flip(1).masked_fill(ids % 3 == 0, -100);
  const sw::StepCount step{targets.ne(-100).sum().item<int64_t>()};
  EXPECT_CLOSE(model->loss(ids.slice(0, 0, 1), targets.slice(0, 0, 1), step) +
                   model->loss(ids.slice(0, 1), targets.slice(0, 1), step),
               model->loss(ids, targets));
}

}  // namespace
