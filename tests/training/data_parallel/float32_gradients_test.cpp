#include "support/shared_folder.h"

namespace {

namespace nn = torch::nn;

torch::TensorOptions bfloat16() { return doubles().dtype(torch::kBFloat16); }

TEST(Float32Gradients, ALongSumLosesNothingAtAnyStage) {
  for (const int stage : {0, 2}) {
    const sw::ProcessGroupManager groups(test_layout(c10::str("{zero: ", stage, "}")));
    nn::Sequential model(sw::Embedding(2, 1), sw::Linear(1, 1), nn::Linear(1, 1));
    sw::fully_shard(model, groups);
    model->to(groups.device(), torch::kBFloat16);
    for (const Tensor& parameter : model->parameters())
      parameter.detach().fill_(parameter.dim() - 1);
    sw::use_float32_gradients(model);
    const sw::DistributedDataParallel ddp(model, groups);
    const Tensor id = torch::zeros({1}, bfloat16().dtype(torch::kLong));
    const int passes = groups.data().backend() == "gloo" && stage > 0 ? 3 : 300;  // each one waits
    for (int pass = 0; pass < passes; ++pass) {
      std::optional<sw::DistributedDataParallel::NoSync> guard;
      if (pass + 1 < passes) guard.emplace(ddp.no_sync());
      model->forward(id).sum().backward();
    }
    for (const auto& item : sw::full_gradients(model, groups)) {
      EXPECT_EQ(item->scalar_type(), torch::kFloat) << item.key();
      EXPECT_EQ(item->sum().item<double>(), passes) << item.key();  // bfloat16 would stop at 256
    }
  }
}

TEST(Float32Gradients, OurLayersNeverRoundTheirWeightsGradient) {
  for (const int stage : {0, 3}) {
    const sw::ProcessGroupManager groups(test_layout(c10::str("{zero: ", stage, "}")));
    nn::Sequential model(sw::Embedding(2, 1), sw::Linear(1, 1));
    sw::fully_shard(model, groups);
    model->to(groups.device(), torch::kBFloat16);
    for (const Tensor& parameter : model->parameters()) parameter.detach().fill_(1);
    sw::use_float32_gradients(model);
    model->forward(torch::zeros({257}, bfloat16().dtype(torch::kLong))).sum().backward();
    sw::sync_gradients(model, groups);
    for (const auto& item : sw::full_gradients(model, groups)) {
      EXPECT_NEAR(item->sum().item<double>(), 257, 1e-3) << item.key();
    }
  }
}

TEST(Float32Gradients, RanksThatLackAGradientAndSharedWeightsKeepThem) {
  const sw::ProcessGroupManager groups(test_layout());
  nn::Module model;
  const Tensor sometimes = model.register_parameter("sometimes", torch::ones({2}, bfloat16()));
  const Tensor thawed = model.register_parameter("thawed", torch::ones({2}, bfloat16()), false);
  sw::SharedWeights<sw::Linear> shared(sw::Linear(1, 1), world());
  shared->to(groups.device(), torch::kBFloat16);
  sw::use_float32_gradients(model);
  sw::use_float32_gradients(shared);
  thawed.set_requires_grad(true);
  for (const int factor : {256, 1}) {
    if (world().rank() == 0) (sometimes.sum() * factor).backward();
    (thawed.sum() * factor).backward();
  }
  sw::sync_gradients(model, groups);
  const auto floats = bfloat16().dtype(torch::kFloat);
  EXPECT_CLOSE(sometimes.grad(), torch::full({2}, 257.0 / world().size(), floats), 1e-4);
  EXPECT_CLOSE(thawed.grad(), torch::full({2}, 257, floats), 1e-4);
  shared(torch::ones({257, 1}, bfloat16())).sum().backward();
  EXPECT_SAME(shared->weight.grad(), torch::full({1, 1}, 257 * world().size(), floats));
}

TEST(MasterWeights, KeepSmallUpdatesAndFollowLoadsAtStage1) {
  const SharedFolder folder;
  const auto run = [&](int stage, const auto& steps) {
    const sw::ProcessGroupManager groups(test_layout(c10::str("{zero: ", stage, "}")));
    nn::Module model;
    const Tensor weight = model.register_parameter("weight", torch::ones({1 << 14}, bfloat16()));
    sw::use_float32_gradients(model);
    sw::AdamW optimizer({weight}, torch::optim::AdamWOptions(0.001).weight_decay(0));
    optimizer.shard_state(model, groups);
    weight.sum().backward();  // with a constant gradient, each step moves by the rate
    const auto master = [&] {
      return static_cast<sw::AdamWParamState&>(*optimizer.state().begin()->second)
          .master()
          .mean()
          .item<double>();
    };
    steps(model, weight, optimizer, groups, master);
  };
  run(1, [&](auto& model, const Tensor& weight, sw::AdamW& optimizer, const auto& groups,
             const auto& master) {
    for (int step = 0; step < 100; ++step) optimizer.step();
    EXPECT_NEAR(master(), 0.9, 1e-5);
    EXPECT_SAME(weight, torch::full_like(weight, 0.8984375));
    sw::save(folder.path(), model, optimizer, groups);
    weight.detach().fill_(5);
    optimizer.param_groups()[0].options().set_lr(0);
    optimizer.step();
    EXPECT_SAME(weight, torch::full_like(weight, 5));
  });
  run(0, [&](auto& model, const Tensor&, sw::AdamW& optimizer, const auto& groups,
             const auto& master) {
    sw::load(folder.path(), model, optimizer, groups);
    optimizer.step();
    EXPECT_NEAR(master(), 0.899, 1e-5);
  });
}

}  // namespace
