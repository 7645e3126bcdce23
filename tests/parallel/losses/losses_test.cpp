#include "support/ranks.h"

namespace {

using Mean = OnEachGroup;
ON_EACH(Mean);

TEST_P(Mean, WeighsRanksByTheirCounts) {
  const std::vector<int64_t> counts = {1, 3, 0, 0};
  const Tensor sum = values(rank == 0 ? 4 : 0);
  const Tensor expected = values(size == 1 ? 4 : 1);  // a mean of means would be 2
  EXPECT_SAME(sw::mean(sum, counts[rank], group), expected);
  EXPECT_SAME(sw::mean(sum, values(counts[rank]).to(torch::kLong), group), expected);
  EXPECT_SAME(sw::mean(sum.to(torch::kLong), counts[rank], group), expected);
  EXPECT_SAME(sw::mean(sum, sw::StepCount{8}, group), values(0.5));
  EXPECT_SAME(sw::mean(values(60000).to(torch::kHalf), 60000, group), values(1).to(torch::kHalf));
}

// The group is a model axis, data, or both.
TEST_P(Mean, HasTheOneProcessGradientAfterSync) {
  const auto& groups = shared_groups();
  const Tensor samples = random_tensor({3, 2}, 1);
  const Tensor twin = random_tensor({2}, 2).requires_grad_();
  samples.mv(twin).square().mean().sqrt().backward();

  torch::nn::Module model;
  const Tensor weight = model.register_parameter("weight", random_tensor({2}, 2));
  const Tensor used = GetParam() == "data" ? weight : sw::copy_to(weight, groups.tensor());
  const Tensor losses = sw::split_to(samples, 0, group).mv(used).square();
  sw::mean(losses.sum(), losses.numel(), group).sqrt().backward();
  sw::sync_gradients(model, groups);
  EXPECT_CLOSE(weight.grad(), twin.grad());
}

TEST(CosineSimilarityMatrix, ComparesAllPairs) {
  const Tensor a = random_tensor({3, 5}, 1);
  const Tensor b = random_tensor({4, 5}, 2);
  const Tensor expected = torch::cosine_similarity(a.unsqueeze(1), b.unsqueeze(0), 2);
  EXPECT_CLOSE(sw::cosine_similarity_matrix(a, b), expected);
  EXPECT_CLOSE(sw::cosine_similarity_matrix(a[1], b), expected.slice(0, 1, 2));
  EXPECT_CLOSE(sw::cosine_similarity_matrix(a[0], a[0]), values({{1}}));
  EXPECT_SAME(sw::cosine_similarity_matrix(a.slice(0, 0, 0), b), expected.slice(0, 0, 0));
  EXPECT_THAT(error_of<sw::Error>([&] { sw::cosine_similarity_matrix(a, b.t()); }),
              Mentions("[3, 5]", "[5, 4]"));
}

TEST(CosineSimilarityMatrix, AZeroRowGivesZerosAndAFiniteGradient) {
  const Tensor zero = values({0, 0}).requires_grad_();
  const Tensor similarity = sw::cosine_similarity_matrix(zero, values({1, 2}));
  similarity.sum().backward();
  EXPECT_SAME(similarity, values({{0}}));
  EXPECT_TRUE(zero.grad().isfinite().all().item<bool>());
  const Tensor half = values({0, 0}).to(torch::kHalf);
  EXPECT_SAME(sw::cosine_similarity_matrix(half, half), values({{0}}).to(torch::kHalf));
}

}  // namespace
