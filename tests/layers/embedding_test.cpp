#include <ATen/CPUGeneratorImpl.h>

#include "support/ranks.h"

namespace {

namespace nn = torch::nn;

using Embeddings = OnEachGroup;
ON_EACH(Embeddings);

Tensor ids_of(const torch::detail::TensorDataContainer& data) {
  return values(data).to(torch::kLong);
}

TEST_P(Embeddings, EveryStockOptionGivesTheStockResult) {
  const nn::EmbeddingOptions plain(7, 3);
  using Options = nn::EmbeddingOptions;
  for (const Options& options :
       {plain, Options(plain).padding_idx(-2), Options(plain).max_norm(0.7).norm_type(1),
        Options(plain).scale_grad_by_freq(true).padding_idx(0), Options(plain).sparse(true),
        Options(plain)._weight(torch::arange(21.0).view({7, 3})), Options(2, 3)}) {
    for (const auto sequence : {std::optional<int64_t>(), std::optional<int64_t>(1)}) {
      torch::manual_seed(4);
      sw::VocabParallelEmbedding ours(options, group, sequence);
      torch::manual_seed(4);
      nn::Embedding stock(Options(options)._weight(
          options._weight().defined() ? options._weight().clone() : Tensor()));
      ours->to(doubles().device(), torch::kDouble);
      stock->to(doubles().device(), torch::kDouble);
      const Tensor ids = ids_of({{0, 6, 5}, {6, 6, 1}}) % options.num_embeddings();
      const Tensor y = sequence ? sw::gather_from(ours(ids), 1, group) : ours(ids);
      const Tensor expected = stock(ids);
      EXPECT_CLOSE(y, expected);
      y.backward(random_tensor(y.sizes(), 1));
      expected.backward(random_tensor(y.sizes(), 1));
      EXPECT_EQ(ours->weight.grad().is_sparse(), options.sparse());
      EXPECT_CLOSE(sw::full_gradients(ours, shared_groups())["weight"],
                   stock->weight.grad().to_dense());
      EXPECT_CLOSE(sw::full_state(ours, shared_groups())["weight"], stock->weight);
    }
  }
}

TEST_P(Embeddings, ARankThatHoldsNoneOfTheIdsGetsAZeroGradient) {
  using Options = nn::EmbeddingOptions;
  for (const Options& options : {Options(8, 2).scale_grad_by_freq(true),
                                 Options(8, 2).max_norm(1e9), Options(8, 2).sparse(true)}) {
    sw::VocabParallelEmbedding table(options, group);
    table->to(doubles().device(), torch::kDouble);
    table(ids_of({0, 0})).sum().backward();
    const Tensor expected = torch::zeros({8, 2}, doubles());
    expected[0] = options.scale_grad_by_freq() ? 1 : 2;
    EXPECT_SAME(sw::full_gradients(table, shared_groups())["weight"], expected);
  }
}

TEST_P(Embeddings, InitialValuesAndGeneratorEqualStock) {
  // Under 16 values; a block and a little; several blocks.
  for (const auto& [rows, width] : {std::pair{3, 5}, {87383, 3}, {50257, 13}}) {
    const auto& generator = at::detail::getDefaultCPUGenerator();
    torch::manual_seed(3);
    const nn::Embedding stock(rows, width);
    const Tensor state = generator.get_state();
    torch::manual_seed(3);
    const sw::VocabParallelEmbedding ours(rows, width, group);
    EXPECT_SAME(generator.get_state(), state);
    EXPECT_SAME(ours->weight, stock->weight.tensor_split(size)[rank]);
  }
}

TEST_P(Embeddings, ABadIdIsTheSameErrorOnEveryLayout) {
  sw::VocabParallelEmbedding table(8, 2, group);
  for (const int64_t id : {8, -1}) {
    EXPECT_THAT(error_of<sw::Error>([&] { table(torch::tensor({int64_t{1}, id})); }),
                Mentions(c10::str("the id ", id, " is out of range; give 0 to 7")));
  }
  EXPECT_THROW(table(torch::ones({2})), sw::Error);
  EXPECT_THROW(sw::Embedding(nn::EmbeddingOptions(8, 2).padding_idx(8), group), sw::ConfigError);
}

struct Tied : nn::Cloneable<Tied> {
  Tied(const sw::Group& group, bool nested) : group(group), nested(nested) { Tied::reset(); }
  void reset() override {
    table = sw::VocabParallelEmbedding(4, 1, group);
    if (nested) {
      register_module("body", nn::Sequential(table));
    } else {
      register_module("table", table);
    }
    head = register_module(
        "head", sw::ColumnParallelLinear(
                    sw::ColumnParallelLinearOptions(1, 4).bias(false).gather_output(true), group));
    head->tie_weight(table);
    if (nested) table = nullptr;
  }
  sw::Group group;
  bool nested;
  sw::VocabParallelEmbedding table{nullptr};
  sw::ColumnParallelLinear head{nullptr};
};

TEST_P(Embeddings, ATiedHeadStaysOneTensor) {
  const Tied first(group, false);
  first.table->weight.detach().copy_(sw::split_to(values({{1}, {2}, {3}, {4}}), 0, group));
  const auto model = std::dynamic_pointer_cast<Tied>(first.clone());
  model->to(doubles().device(), torch::kDouble);
  ASSERT_EQ(sw::parameters(model).size(), 1U);
  EXPECT_FALSE(model->head->weight.is_alias_of(first.head->weight));
  model->head(model->table(ids_of({2}))).sum().backward();
  EXPECT_SAME(sw::full_gradients(model, shared_groups())["head.weight"],
              values({{3}, {3}, {13}, {3}}));
  torch::optim::SGD(sw::parameters(model), 1).step();
  EXPECT_SAME(sw::full_state(model, shared_groups())["table.weight"],
              values({{-2}, {-1}, {-10}, {1}}));
}

using EmbeddingsWithPeers = OnEachGroup;
WITH_PEERS(EmbeddingsWithPeers);

TEST_P(EmbeddingsWithPeers, WhatWouldDependOnTheLayoutIsRefused) {
  const sw::ProcessGroupManager groups(test_layout());
  const sw::Embedding capped(nn::EmbeddingOptions(4, 2).max_norm(1));
  EXPECT_THAT(error_of<sw::ConfigError>([&] { sw::sync_gradients(capped, groups); }),
              Mentions("`max_norm`", "'data'"));
  EXPECT_THROW(sw::SharedWeights<sw::Embedding>(capped, group), sw::ConfigError);

  sw::SharedWeights<sw::Linear> head(sw::Linear(2, 4), group);
  EXPECT_THAT(error_of<sw::ConfigError>([&] { head->tie_weight(capped); }), Mentions("copy_to"));
  const sw::Plan plan = {{.pattern = "0", .style = "column", .group = GetParam()}};
  EXPECT_THAT(error_of<sw::ConfigError>(
                  [&] { sw::parallelize(nn::Sequential(head), plan, shared_groups()); }),
              Mentions("is in SharedWeights"));
}

TEST_P(Embeddings, ATieThatCannotHoldIsAnError) {
  const Tied tied(group, false);
  nn::Sequential apart(std::dynamic_pointer_cast<nn::SequentialImpl>(
      nn::Sequential(tied.table, tied.head)->clone()));
  EXPECT_THROW(apart->forward(torch::tensor({0})), sw::Error);
  const auto copy = std::dynamic_pointer_cast<Tied>(Tied(group, true).clone());
  EXPECT_THAT(error_of<sw::Error>([&] { copy->head(torch::ones({1})); }),
              Mentions("tie_weight again"));
  EXPECT_THAT(
      error_of<sw::ConfigError>([&] { copy->head->tie_weight(sw::Embedding(5, 1, group)); }),
      Mentions("[4, 1]", "[5, 1]"));
}

struct TiedThroughContainer : nn::Cloneable<TiedThroughContainer> {
  TiedThroughContainer() { TiedThroughContainer::reset(); }
  void reset() override {
    table = sw::Embedding(4, 2);
    body = register_module("body", nn::Sequential(table));
    head = register_module("head", sw::Linear(2, 4));
    head->tie_weight(table);
  }
  sw::Embedding table{nullptr};
  nn::Sequential body{nullptr};
  sw::Linear head{nullptr};
};

TEST(Embedding, ATieThatACloneCannotKeepIsAnErrorUntilItIsMadeAgain) {
  const TiedThroughContainer first;
  const auto copy = std::dynamic_pointer_cast<TiedThroughContainer>(first.clone());
  EXPECT_THAT(error_of<sw::Error>([&] { copy->head(torch::ones({2})); }),
              Mentions("clone()", "tie_weight"));
  copy->head->tie_weight(sw::Embedding(copy->body->ptr<sw::EmbeddingImpl>(0)));
  EXPECT_NO_THROW(copy->head(torch::ones({2})));
  EXPECT_EQ(sw::parameters(copy).size(), 2U);
}

}  // namespace
