// ZeRO's stages change what a rank holds and sends, and never the answer.

#include <ATen/autocast_mode.h>

#include "support/shared_folder.h"
#include "support/warnings.h"

namespace {

namespace nn = torch::nn;

// No rank count divides these, and the table and `up` are large enough for stage 1.
constexpr int64_t kWords = 523, kWidth = 33, kHidden = 251, kRows = 5, kLength = 7;

/// A gated block between a table and the head that is tied to it, of our layers or of stock ones.
template <typename Linear, typename Embedding>
struct Net : nn::Cloneable<Net<Linear, Embedding>> {
  static constexpr bool kIsOurs = std::is_same_v<Linear, sw::Linear>;

  Net() { Net::reset(); }
  void reset() override {
    tokens = this->register_module(
        "tokens", Embedding(nn::EmbeddingOptions(kWords, kWidth).padding_idx(400)));
    frozen = this->register_module("frozen", Linear(kWidth, kWidth));
    up = this->register_module("up", Linear(kWidth, 2 * kHidden));
    down = this->register_module("down", Linear(kHidden, kWidth));
    narrow = this->register_module("narrow", Linear(kWidth, 1));  // some ranks hold no row of it
    unused = this->register_module("unused", Linear(kWidth, kWords));
    frozen->weight.set_requires_grad(false);
    if constexpr (kIsOurs) {
      head = this->register_module("head", Linear(nn::LinearOptions(kWidth, kWords).bias(false)));
      head->tie_weight(tokens);
    }
  }

  Tensor loss_sum(const Tensor& ids, bool recomputes = false) {
    const auto block = [this](const Tensor& x) {
      const auto halves = up(x).tensor_split(2, -1);
      return x + down(halves[0].sigmoid() * halves[1]);
    };
    Tensor x = frozen(tokens(ids));
    x = recomputes ? sw::recompute(block, x) : block(x);
    x = x * narrow(x).tanh();
    const Tensor targets = ((ids * 7 + 1) % kWords).masked_fill(ids % 3 == 0, -100);
    const auto summed = nn::functional::CrossEntropyFuncOptions().reduction(torch::kSum);
    if constexpr (kIsOurs) {
      return head->cross_entropy(x, targets, summed);
    } else {
      return nn::functional::cross_entropy(torch::linear(x, tokens->weight).flatten(0, 1),
                                           targets.flatten(), summed);
    }
  }

  Embedding tokens{nullptr};
  Linear frozen{nullptr}, up{nullptr}, down{nullptr}, narrow{nullptr}, unused{nullptr},
      head{nullptr};
};
using Ours = Net<sw::Linear, sw::Embedding>;
using Stock = Net<nn::Linear, nn::Embedding>;

sw::ProcessGroupManager at_stage(int stage, int tensor = 1) {
  return sw::ProcessGroupManager(
      test_layout(c10::str("{tensor: ", tensor, ", zero: ", stage, "}")));
}

/// With 4 ranks, the layers are split over `tensor` too.
int tensor_ranks() { return world().size() == 4 ? 2 : 1; }

std::shared_ptr<Ours> make_ours(const sw::ProcessGroupManager& groups) {
  torch::manual_seed(1);
  auto model = std::make_shared<Ours>();
  sw::parallelize(model,
                  {{.pattern = "tokens", .style = "vocab"},
                   {.pattern = "up", .style = "column", .segments = {1, 1}},
                   {.pattern = "down", .style = "row"},
                   {.pattern = "head", .style = "column"}},
                  groups);
  sw::fully_shard(model, groups);
  model->to(groups.device(), torch::kDouble);
  return model;
}

Tensor batch_of(int64_t seed, int64_t rows = kRows) {
  const Tensor ids =
      torch::randint(kWords, {rows, kLength}, at::detail::createCPUGenerator(seed), torch::kLong);
  ids[0].slice(0, 0, 3).fill_(400);  // the padding row, and a repeated id
  ids[0].slice(0, 3, 5).fill_(1);
  return ids.to(shared_groups().device());
}

Tensor loss_of(Ours& model, const Tensor& ids, const sw::ProcessGroupManager& groups,
               bool recomputes = false) {
  return sw::mean(model.loss_sum(sw::split_to(ids, 0, groups.data()), recomputes),
                  sw::StepCount{50}, groups.data());
}

const torch::optim::AdamWOptions kOptions = torch::optim::AdamWOptions(0.01).eps(1e-4);

void train(Ours& model, sw::AdamW& optimizer, const sw::ProcessGroupManager& groups, int first,
           int end) {
  for (int step = first; step < end; ++step) {
    optimizer.zero_grad();
    loss_of(model, batch_of(step), groups).backward();
    sw::sync_gradients(model, groups);
    optimizer.step();
  }
}

void expect_same_state(Ours& model, const sw::ProcessGroupManager& groups,
                       const torch::OrderedDict<std::string, Tensor>& expected) {
  const auto state = sw::full_state(model, groups);
  for (const auto& item : expected) EXPECT_CLOSE(state[item.key()], *item) << item.key();
}

void follow_stock_adamw(const sw::ProcessGroupManager& groups) {
  torch::manual_seed(1);
  Stock twin;
  twin.to(groups.device(), torch::kDouble);
  torch::optim::AdamW stock(twin.parameters(), kOptions);
  const auto model = make_ours(groups);
  sw::AdamW optimizer(sw::parameters(model), kOptions);
  optimizer.shard_state(model, groups);
  for (int step = 0; step < 20; ++step) {
    stock.zero_grad();
    optimizer.zero_grad();
    // The second micro-batch has one row, so most ranks get none.
    for (const Tensor& ids : {batch_of(step), batch_of(100 + step, 1)}) {
      (twin.loss_sum(ids) / 50).backward();
      loss_of(*model, ids, groups, /*recomputes=*/step % 4 == 3).backward();
    }
    sw::sync_gradients(model, groups);
    const auto gradients = sw::full_gradients(model, groups);
    for (const auto& item : twin.named_parameters()) {
      ASSERT_EQ(gradients.contains(item.key()), item->grad().defined()) << item.key();
      if (!item->grad().defined()) continue;
      ASSERT_TRUE(is_close(gradients[item.key()], item->grad()))
          << item.key() << " at step " << step;
    }
    stock.step();
    optimizer.step();
  }
  expect_same_state(*model, groups, twin.named_parameters());
  EXPECT_NO_THROW(sw::check_replicas(model, groups));
  const auto& state = static_cast<const sw::AdamWParamState&>(
      *optimizer.state().at(model->up->weight.unsafeGetTensorImpl()));
  EXPECT_EQ(sw::all_reduce(torch::tensor(state.exp_avg().numel()), world()).item<int64_t>(),
            2 * kHidden * kWidth);
  EXPECT_EQ(optimizer.state().count(model->frozen->weight.unsafeGetTensorImpl()), 0U);
}

TEST(Zero, EachStageFollowsStockAdamW) {
  for (int tensor = 1; tensor <= tensor_ranks(); ++tensor) {
    for (int stage = 1; stage <= 3; ++stage) {
      SCOPED_TRACE(c10::str("stage ", stage, ", tensor ", tensor));
      follow_stock_adamw(at_stage(stage, tensor));
    }
  }
}

TEST(Zero, ACheckpointResumesAtEveryOtherStageAndLayout) {
  const auto alone = sw::ProcessGroupManager::alone({}, shared_groups().device());
  const auto whole = make_ours(alone);
  sw::AdamW unbroken(sw::parameters(whole), kOptions);
  train(*whole, unbroken, alone, 0, 6);
  const SharedFolder folder;
  int step = 0;
  for (const auto& [stage, tensor] : {std::pair{1, tensor_ranks()},
                                      {3, 1},
                                      {1, 1},
                                      {2, tensor_ranks()},
                                      {0, world().size()},
                                      {3, tensor_ranks()}}) {
    const auto groups = at_stage(stage, tensor);
    std::optional<sw::SkipInit> skip;
    if (step > 0) skip.emplace();
    const auto model = make_ours(groups);
    sw::AdamW optimizer(sw::parameters(model), kOptions);
    if (step != 2) optimizer.shard_state(model, groups);
    if (step > 0) sw::load(folder.path(), model, optimizer, groups);
    if (step == 2) optimizer.shard_state(model, groups);  // which cuts the state that it finds
    train(*model, optimizer, groups, step, step + 1);
    sw::save(folder.path(), model, optimizer, groups);
    if (++step == 6) expect_same_state(*model, groups, sw::full_state(whole, alone));
  }
}

TEST(Zero, VerifyResetAndCloneFollowTheShards) {
  const auto groups = at_stage(3, tensor_ranks());
  const auto report = sw::verify(
      make_ours, [](Ours& model, const auto& over) { return loss_of(model, batch_of(0), over); },
      groups);
  EXPECT_TRUE(report.ok()) << report;

  const auto model = make_ours(groups);
  const auto clone = std::dynamic_pointer_cast<Ours>(model->clone());
  EXPECT_SAME(loss_of(*clone, batch_of(0), groups), loss_of(*model, batch_of(0), groups));
  const auto alone = sw::ProcessGroupManager::alone({}, groups.device());
  const auto whole = make_ours(alone);
  for (const auto& one : {model, whole}) {
    torch::manual_seed(2);
    one->tokens->reset_parameters();
    one->up->reset_parameters();
    one->down->reset_parameters();
  }
  expect_same_state(*model, groups, sw::full_state(whole, alone));
}

TEST(Zero, GradientPenaltiesSparseTablesAndAutocast) {
  const auto gradients_at = [](int stage) {
    const auto groups = at_stage(stage);
    torch::manual_seed(1);
    nn::Sequential model(sw::Embedding(nn::EmbeddingOptions(3, 5).sparse(true)), sw::Linear(5, 7),
                         nn::Tanh(), sw::Linear(7, 2));
    sw::fully_shard(model, groups);
    model->to(groups.device());
    auto linear = model->ptr<sw::LinearImpl>(1);
    const Tensor x = random_tensor({4, 5}, world().rank()).to(torch::kFloat).requires_grad_();
    const Tensor y =
        linear->forward(x).tanh().sum() + torch::linear(x, linear->gathered_weight()).sin().sum();
    torch::autograd::grad({y}, {x}, {}, true, true)[0].square().sum().backward();
    model->forward(torch::tensor({world().rank() % 3, 2, 2}).to(groups.device()))
        .square()
        .sum()
        .backward();
    at::autocast::set_autocast_enabled(groups.device().type(), true);
    const Tensor low = linear->forward(x);
    at::autocast::set_autocast_enabled(groups.device().type(), false);
    at::autocast::clear_cache();
    EXPECT_EQ(low.element_size(), 2);
    (low.sum() / 4096).backward();
    sw::sync_gradients(model, groups);
    EXPECT_TRUE(model->parameters()[0].grad().is_sparse());
    return sw::full_gradients(model, groups);
  };
  const auto expected = gradients_at(0);
  for (const int stage : {2, 3}) {
    for (const auto& item : gradients_at(stage))
      EXPECT_CLOSE(*item, expected[item.key()], 2e-5) << item.key();
  }
}

using ZeroOnPeers = OnEachGroup;
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(ZeroOnPeers);
INSTANTIATE_ON(ZeroOnPeers, std::vector<std::string>(world().size() > 1 ? 1 : 0, "world"));

nn::Sequential three_layers(const sw::ProcessGroupManager& groups) {
  torch::manual_seed(groups.data().rank());  // the first rank's values must win
  nn::Sequential model(sw::Linear(6, 6), sw::Linear(6, 6), sw::Linear(6, 6));
  sw::fully_shard(model, groups);
  model->to(groups.device(), torch::kDouble);
  return model;
}

TEST_P(ZeroOnPeers, Stage2GathersOnceAndStage3Twice) {
  for (const int stage : {2, 3}) {
    const auto groups = at_stage(stage);
    auto model = three_layers(groups);
    torch::manual_seed(0);
    EXPECT_SAME(model->ptr<sw::LinearImpl>(0)->gathered_weight(),
                nn::Linear(6, 6)->weight.to(doubles()));
    for (int pass = 0; pass < 3; ++pass) {  // later passes prefetch, which must add no call
      const int64_t before = groups.data().counters().calls;
      model->forward(random_tensor({2, 6}, 0).requires_grad_()).sum().backward();
      EXPECT_EQ(groups.data().counters().calls - before, 3 * stage);
    }
  }
}

TEST_P(ZeroOnPeers, TheNextWeightIsPrefetchedButNeverUsedStale) {
  const auto groups = at_stage(3);
  auto model = three_layers(groups);
  const torch::NoGradGuard no_grad;
  const Tensor x = random_tensor({2, 6}, 0);
  model->forward(x);
  const int64_t before = groups.data().counters().calls;
  model->ptr<sw::LinearImpl>(0)->forward(x);
  sw::barrier(groups.data());
  EXPECT_EQ(groups.data().counters().calls - before, groups.data().backend() == "shm" ? 2 : 3);
  const auto second = model->ptr<sw::LinearImpl>(1);
  second->weight.zero_();
  EXPECT_SAME(second->forward(x), second->bias.expand({2, 6}));
}

TEST_P(ZeroOnPeers, GatheredWeightsLetOneCopyRunAlone) {
  const auto groups = at_stage(3);
  auto model = three_layers(groups);
  const Tensor x = random_tensor({2, 6}, 0);
  const Tensor expected = model->forward(x);
  const auto first = model->ptr<sw::LinearImpl>(0);
  EXPECT_THAT(error_of<sw::Error>([&] { sw::inference::linear(x.clone(), x, *first); }),
              Mentions("GatheredWeights"));
  {
    std::optional<sw::GatheredWeights> outer(model);
    const sw::GatheredWeights inner(model);
    outer.reset();
    if (rank == 0) {
      EXPECT_SAME(model->forward(x), expected);
    }
    first->weight.fill_(2);
  }
  EXPECT_TRUE(first->weight.requires_grad());
  EXPECT_SAME(first->gathered_weight(), torch::full({6, 6}, 2, doubles()));
}

TEST_P(ZeroOnPeers, Stage1TakesRanksThatUseDifferentParameters) {
  const auto groups = at_stage(1);
  nn::Module model;
  std::vector<Tensor> all;
  for (const char* name : {"a", "b", "c"})
    all.push_back(model.register_parameter(name, torch::ones({1, 1 << 14}, doubles())));
  sw::AdamW optimizer(all, kOptions);
  optimizer.shard_state(model, groups);
  EXPECT_EQ(optimizer.state_split(all[0])->dim, 1);
  if (rank < 2) (all[rank].sum() * size * (rank == 0 ? 1 : 3)).backward();
  EXPECT_THAT(error_of<sw::MismatchError>([&] { optimizer.step(); }),
              Mentions("`a`", "sync_gradients"));
  sw::sync_gradients(model, groups);
  optimizer.step();
  EXPECT_CLOSE(all[0].grad(), torch::ones_like(all[0]));
  EXPECT_CLOSE(all[1].grad(), 3 * torch::ones_like(all[0]));
  EXPECT_CLOSE(all[1], torch::full_like(all[0], 1 - 1e-4 - 0.01 * 3 / (3 + 1e-4)));
  EXPECT_SAME(all[2], torch::ones_like(all[0]));  // not even weight decay
}

TEST_P(ZeroOnPeers, GradientsThatArriveInOppositeOrdersAreNeverMixed) {
  const auto groups = at_stage(2);
  auto model = three_layers(groups);
  const Tensor a = model->register_parameter("a", torch::ones({2}, doubles()));
  const Tensor b = model->register_parameter("b", torch::ones({2}, doubles()));
  {
    const sw::DistributedDataParallel ddp(model, groups, /*bucket_bytes=*/16);
    const Tensor first = (rank == 0 ? a : 10 * b).sum();
    (first + (rank == 0 ? 10 * b : a).sum()).backward();
  }
  EXPECT_CLOSE(a.grad(), values({1, 1}));
  EXPECT_CLOSE(b.grad(), values({10, 10}));
}

TEST_P(ZeroOnPeers, MistakesAreNamed) {
  const auto groups = at_stage(2);
  nn::Sequential early(sw::Linear(2, 2));
  {
    const sw::DistributedDataParallel ddp(early, groups);
    EXPECT_THAT(error_of<sw::ConfigError>([&] { sw::fully_shard(early, groups); }),
                Mentions("DistributedDataParallel"));
  }
  auto model = three_layers(groups);
  EXPECT_THAT(error_of<sw::ConfigError>([&] { sw::parallelize(model, {{"0", "column"}}, groups); }),
              Mentions("after parallelize"));
  const auto layer = model->ptr<sw::LinearImpl>(rank == 0 ? 0 : 1);
  EXPECT_THAT(error_of<sw::MismatchError>([&] { layer->forward(random_tensor({2, 6}, 0)); }),
              Mentions("`0.weight`", "`1.weight`"));
}

TEST_P(ZeroOnPeers, AStageThatIsNeverSetUpGetsAWarning) {
  for (const auto& [stage, call] : {std::pair{1, "shard_state"}, {3, "fully_shard"}}) {
    Warnings warnings;
    const auto groups = at_stage(stage);
    sw::sync_gradients(sw::Linear(2, 2), groups);
    EXPECT_THAT(warnings.text, Mentions(call));
  }
  Warnings warnings;
  at_stage(2);
  EXPECT_THAT(warnings.text, Mentions("zero: 2"));
}

}  // namespace
