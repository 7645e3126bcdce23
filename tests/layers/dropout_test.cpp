#include "support/ranks.h"

namespace {

using Dropouts = OnEachGroup;
ON_EACH(Dropouts);

TEST_P(Dropouts, TheMaskIsTheSameOnEveryLayout) {
  sw::Dropout drop(0.5);
  const Tensor whole = random_tensor({6, 10}, 1);
  torch::manual_seed(2);
  const Tensor expected = drop(whole);
  const Tensor next = drop(whole);
  EXPECT_FALSE(next.equal(expected));
  const auto& groups = shared_groups();
  const auto even = [](int64_t length, const sw::Group& over) {
    return sw::Partition::even(length, over.size());
  };
  for (const sw::Placement& placement : std::vector<sw::Placement>{
           {{0, even(6, group), group}},
           {{-1, even(10, group), group}},
           {{1, sw::Partition::even(10, size, 1), group}},  // one rank has all
           {{1, sw::Partition::even(10, size, 5), group, {1, 1}}},
           {{0, even(6, groups.data()), groups.data()},
            {1, even(10, groups.tensor()), groups.tensor()}}}) {
    torch::manual_seed(2);
    const Tensor part = sw::local_part(whole, placement).t().contiguous().t();
    EXPECT_SAME(drop(part, placement), sw::local_part(expected, placement));
    EXPECT_SAME(drop(part, placement), sw::local_part(next, placement));
  }
  EXPECT_THROW(drop(whole, {{0, even(700, group), group}}), sw::ConfigError);
}

TEST(Dropout, KeepsTheRightShareAndScalesIt) {
  torch::manual_seed(0);
  const Tensor x = torch::ones({50, 40, 101}, doubles()).requires_grad_();
  torch::nn::Sequential model(sw::Dropout(0.2));
  const Tensor y = model->forward(x);
  const Tensor kept = (y != 0).to(torch::kDouble);
  EXPECT_SAME(y, kept * 1.25);
  EXPECT_NEAR(kept.mean().item<double>(), 0.8, 0.004);
  for (const int64_t dim : {0, 1, 2}) {  // neighbours are independent
    EXPECT_NEAR((kept * kept.roll(1, dim)).mean().item<double>(), 0.64, 0.006);
  }
  y.sum().backward();
  EXPECT_SAME(x.grad(), y);
  torch::manual_seed(0);
  EXPECT_SAME(model->forward(x.cpu()), y);  // the CPU's mask is the GPU's

  model->eval();
  EXPECT_TRUE(model->forward(x).is_same(x));
  EXPECT_SAME(sw::Dropout(1.0)(values(3)), values(0));
  EXPECT_THROW(sw::Dropout(1.5), sw::ConfigError);
}

}  // namespace
