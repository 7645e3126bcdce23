#include <ATen/autocast_mode.h>

#include "support/ranks.h"

namespace {

namespace nn = torch::nn;

class Autocast {
 public:
  explicit Autocast(bool enabled) {
    at::autocast::set_autocast_dtype(device_, at::kBFloat16);
    at::autocast::set_autocast_enabled(device_, enabled);
  }
  ~Autocast() {
    at::autocast::set_autocast_enabled(device_, false);
    at::autocast::clear_cache();
  }

 private:
  c10::DeviceType device_ = shared_groups().device().type();
};

/// Every layer that takes activations, sequence parallel or not.
struct Block : nn::Module {
  Block(const sw::Group& group, bool sequence_parallel)
      : sequence(sequence_parallel ? group : sw::Group()), group(group) {
    const auto dim = sequence_parallel ? std::optional<int64_t>(0) : std::nullopt;
    torch::manual_seed(0);
    table = register_module("table", sw::Embedding(nn::EmbeddingOptions(9, 8), group, dim));
    norm = register_module(
        "norm", sw::SharedWeights<nn::LayerNorm>(nn::LayerNorm(std::vector<int64_t>{8}), sequence));
    up = register_module(
        "up",
        sw::ColumnParallelLinear(sw::ColumnParallelLinearOptions(8, 13).sequence_dim(dim), group));
    down = register_module(
        "down",
        sw::RowParallelLinear(sw::RowParallelLinearOptions(13, 8).sequence_dim(dim), group));
    head = register_module(
        "head",
        sw::ColumnParallelLinear(sw::ColumnParallelLinearOptions(8, 9).sequence_dim(dim), group));
    to(doubles().device());
  }
  Tensor forward(const Tensor& ids) {
    const Tensor x = down(torch::gelu(up(norm(table(ids)))));
    dtype = x.scalar_type();
    const Tensor logits =
        head(drop(x, {{0, sw::Partition::even(ids.size(0), sequence.size()), sequence}}));
    return sw::vocab_parallel_cross_entropy(logits, ids, 9, group);
  }

  sw::Group sequence, group;
  sw::Embedding table{nullptr};
  sw::SharedWeights<nn::LayerNorm> norm{nullptr};
  sw::ColumnParallelLinear up{nullptr}, head{nullptr};
  sw::RowParallelLinear down{nullptr};
  sw::Dropout drop{0.25};
  at::ScalarType dtype = at::kByte;
};

class Recompute : public OnEachGroup {
 protected:
  enum class Precision { Float, Autocast, Weights };

  /// The loss, every gradient, and the next random number.
  static Tensor outcome(Block& model, Precision precision, bool recompute) {
    if (precision == Precision::Weights) model.to(at::kBFloat16);
    model.zero_grad();
    torch::manual_seed(1);
    const Tensor ids = values({8, 0, 3, 3, 5}).to(torch::kLong);
    Tensor loss;
    {
      const Autocast autocast(precision == Precision::Autocast);
      loss = recompute ? sw::recompute(model, ids) : model.forward(ids);
    }
    torch::rand({1});
    loss.backward();
    EXPECT_EQ(model.dtype, precision == Precision::Float ? at::kFloat : at::kBFloat16);
    std::vector<Tensor> all = {loss.detach().cpu().view({1}), torch::rand({1})};
    for (const auto& item : sw::full_gradients(model, shared_groups()))
      all.push_back(item->cpu().flatten());
    return torch::cat(all);
  }
};
ON_EACH(Recompute);

TEST_P(Recompute, GivesTheSameBitsInEveryPrecision) {
  Block twin(sw::Group(), false);
  const Tensor exact = outcome(twin, Precision::Float, false);
  for (const bool sequence_parallel : {false, true}) {
    for (const auto precision : {Precision::Float, Precision::Autocast, Precision::Weights}) {
      Block model(group, sequence_parallel);
      const Tensor plain = outcome(model, precision, false);
      EXPECT_SAME(outcome(model, precision, true), plain);
      EXPECT_CLOSE(plain, exact, precision == Precision::Float ? 1e-6 : 0.02);
    }
  }
}

TEST(RecomputeAlone, TakesFunctionsWithSeveralInputsAndOutputsAndKeepsNoActivation) {
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
  const auto function = [&](const Tensor& a, double scale, const std::vector<Tensor>& more) {
    const Tensor hidden = torch::dropout(a * scale, 0.5, true);
    activation = hidden.storage().getWeakStorageImpl();
    return std::tuple(hidden.sin() * more[0], 7, more[0].argmax());
  };
  std::vector<Tensor> gradients;
  for (const bool recompute : {false, true}) {
    torch::manual_seed(0);
    const Tensor a = random_tensor({20}, 1).requires_grad_();
    const auto [y, seven, index] = recompute ? sw::recompute(function, a, 2.0, std::vector{a.cos()})
                                             : function(a, 2.0, {a.cos()});
    EXPECT_EQ(activation->expired(), recompute);
    EXPECT_EQ(seven, 7);
    EXPECT_SAME(index, a.cos().argmax());
    y.sum().backward();
    gradients.push_back(a.grad());
  }
  EXPECT_CLOSE(gradients[0], gradients[1]);

  const auto in_place = [](const Tensor& input) { return input.mul_(2).sin(); };
  EXPECT_THAT(error_of<sw::Error>([&] { sw::recompute(in_place, values({1})); }),
              Mentions("in place"));
}

TEST(RecomputeAlone, CarriesTheDropoutScopeIntoBackward) {
  sw::Dropout drop(0.5);
  const Tensor x = torch::ones({2, 50}, doubles()).requires_grad_();
  const Tensor y = [&] {
    const int size = world().size();
    const sw::DropoutScope scope({{0, sw::Partition::even(2L * size, size), world()}});
    return sw::recompute(drop, x);
  }();
  y.sum().backward();
  EXPECT_SAME(x.grad(), y);
}

TEST(RecomputeAlone, AHookThatTheFunctionAddsRunsOnce) {
  const Tensor x = values({1, 2}).requires_grad_();
  const Tensor weight = values({3, 4}).requires_grad_();
  const auto function = [&](const Tensor& input) {
    input.register_hook([](const Tensor& gradient) { return -gradient; });
    weight.register_hook([](const Tensor& gradient) { return gradient * 10; });
    return input * weight;
  };
  sw::recompute(function, x * 1).sum().backward();
  EXPECT_SAME(x.grad(), values({-3, -4}));
  EXPECT_SAME(weight.grad(), values({10, 20}));
}

TEST(RecomputeAlone, ASecondRunThatWouldDifferIsRefused) {
  struct Batch {
    Tensor hidden, mask;
  };
  nn::Sequential model(nn::Linear(4, 4), sw::Dropout(0.5));
  Batch batch;
  double scale = 1;
  const auto block = [&](const Batch& given) {
    return model->forward(given.hidden + given.mask) * scale;
  };
  const auto refusal = [&](const std::function<void()>& change) {
    batch = {torch::ones({9, 4}), torch::ones({9, 4})};
    const Tensor y = sw::recompute(block, batch);
    change();
    return error_of<sw::Error>([&] { y.sum().backward(); });
  };
  EXPECT_THAT(refusal([&] { batch.mask.uniform_(); }), Mentions("[9, 4]", "changed in place"));
  EXPECT_THAT(refusal([&] { model->parameters()[0].detach().add_(1); }), Mentions("[4, 4]"));
  const auto differs = Mentions("did not compute in backward what it computed in forward");
  EXPECT_THAT(refusal([&] { scale = 2; }), differs);
  EXPECT_THAT(refusal([&] { model->parameters()[1].set_requires_grad(false); }), differs);
  EXPECT_THAT(refusal([&] { model->eval(); }), differs);

  const auto masked = [&](const Tensor& x) { return (x * scale).masked_fill(x > 2, -1e9); };
  const Tensor scores = sw::recompute(masked, torch::arange(9.0).requires_grad_());
  scale = 3;
  EXPECT_THAT(error_of<sw::Error>([&] { scores.sum().backward(); }), differs);

  batch.hidden = torch::ones({2}, torch::requires_grad()) * 2;
  const auto in_place = [](const Batch& given) { return given.hidden.mul_(2); };
  EXPECT_THAT(error_of<sw::Error>([&] { sw::recompute(in_place, batch); }), Mentions("in place"));
  const Tensor loss = sw::recompute(model, torch::ones({4})).sum();
  loss.backward();
  EXPECT_THAT(error_of<sw::Error>([&] { loss.backward(); }), Mentions("retain_graph"));
}

TEST_P(Recompute, ACollectivesResultBelongsToTheFunction) {
  const Tensor x = values({1, 2}).requires_grad_();
  Tensor kept;
  const auto function = [&](const Tensor& input) {
    kept = sw::all_gather(input, 0, group);
    return input.sin() + kept.sum();
  };
  const Tensor y = sw::recompute(function, x);
  kept.zero_();
  y.sum().backward();
  EXPECT_CLOSE(x.grad(), x.cos());
}

TEST_P(Recompute, ASequenceParallelColumnKeepsOnlyItsShard) {
  sw::ColumnParallelLinear column(sw::ColumnParallelLinearOptions(3, 5).sequence_dim(0), group);
  const Tensor x = torch::ones({2, 3}, torch::requires_grad());
  const Tensor y = column(x).relu_();
  // If the gathered input were kept, the shard itself would not be.
  x.detach().zero_();
  EXPECT_THAT(error_of<c10::Error>([&] { y.sum().backward(); }), Mentions("inplace", "[2, 3]"));
}

TEST(RecomputeAlone, DrawsTheSameOnADeviceThatNoInputIsOn) {
  const Tensor weight = torch::ones({64}, doubles()).requires_grad_();
  const auto function = [&](const Tensor& scale) {
    return torch::dropout(weight, 0.5, /*train=*/true) * scale;
  };
  const Tensor y = sw::recompute(function, torch::ones({}));
  y.sum().backward();
  EXPECT_SAME(weight.grad(), y);
}

TEST(RecomputeAlone, RefusesASecondRunWithOtherValuesOnEveryDevice) {
  const Tensor x = values({1, 2, 3}).requires_grad_();
  double factor = 2;
  const Tensor fine = sw::recompute([](const Tensor& input) { return input.to(torch::kHalf); }, x);
  const Tensor y = sw::recompute([&](const Tensor& input) { return input * factor; }, fine);
  factor = 3;
  EXPECT_THAT(error_of<sw::Error>([&] { y.sum().backward(); }), Mentions("did not compute"));
}

}  // namespace
