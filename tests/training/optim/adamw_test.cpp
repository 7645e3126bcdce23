#include "support/ranks.h"

namespace {

namespace optim = torch::optim;

std::vector<Tensor> some_parameters() {
  std::vector<Tensor> all = {
      random_tensor({5, 37}, 1),
      random_tensor({2, 3, 4, 5}, 2).contiguous(at::MemoryFormat::ChannelsLast),
      random_tensor({6, 4}, 3).slice(1, 0, 2),  // has gaps
      random_tensor({0, 3}, 4), random_tensor({}, 5)};
  for (Tensor& parameter : all) parameter = parameter.detach().requires_grad_();
  return all;
}

/// Row-major whatever the parameter's strides. The last parameter has one on every other step.
void give_gradients(const std::vector<Tensor>& parameters, int step) {
  for (const Tensor& parameter : parameters) {
    parameter.mutable_grad() = random_tensor(parameter.sizes(), 10 + step).to(parameter.dtype());
  }
  if (step % 2 == 1) parameters.back().mutable_grad().reset();
}

template <typename Optimizer>
std::vector<Tensor> train(bool amsgrad) {
  const auto parameters = some_parameters();
  const auto options = optim::AdamWOptions(0.05).amsgrad(amsgrad);
  auto second = std::make_unique<optim::AdamWOptions>(options);
  second->lr(0.2).betas({0.8, 0.9}).eps(1e-3).weight_decay(0.3);
  Optimizer optimizer(
      {optim::OptimizerParamGroup({parameters[0], parameters[1]}),
       optim::OptimizerParamGroup({parameters.begin() + 2, parameters.end()}, std::move(second))},
      options);
  optim::StepLR schedule(optimizer, 3, 0.5);
  for (int step = 0; step < 10; ++step) {
    give_gradients(parameters, step);
    optimizer.step();
    schedule.step();
  }
  return parameters;
}

TEST(AdamW, FollowsTheStockOptimizer) {
  for (const bool amsgrad : {false, true}) {
    const auto ours = train<sw::AdamW>(amsgrad);
    const auto stock = train<optim::AdamW>(amsgrad);
    for (size_t i = 0; i < ours.size(); ++i) EXPECT_CLOSE(ours[i], stock[i]) << i;
  }
}

TEST(AdamW, StepsATiedOrSparseParameterAsADenseOneOnce) {
  const Tensor ours = random_tensor({4, 2}, 1).requires_grad_();
  const Tensor stock = random_tensor({4, 2}, 1).requires_grad_();
  stock.mutable_grad() = random_tensor({4, 2}, 2).relu();
  ours.mutable_grad() = stock.grad().to_sparse();
  const Tensor loss = sw::AdamW({ours, ours}).step([] { return values(7); });
  optim::AdamW({stock}).step();
  EXPECT_CLOSE(ours, stock);
  EXPECT_SAME(loss, values(7));
}

class MasterCopies : public testing::TestWithParam<at::ScalarType> {
 protected:
  /// Each step is far below what the 16-bit parameter can hold.
  void step(sw::AdamW& optimizer, int times) {
    for (int i = 0; i < times; ++i) {
      narrow.mutable_grad() = torch::ones_like(narrow);
      wide.mutable_grad() = torch::ones_like(wide);
      optimizer.step();
      twin.step();
    }
  }

  const optim::AdamWOptions options{1e-4};
  const Tensor narrow = values({1, 2, 3}).to(GetParam()).requires_grad_();
  const Tensor wide = values({1, 2, 3}).to(at::kFloat).requires_grad_();
  sw::AdamW twin{std::vector{wide}, options};
};
INSTANTIATE_TEST_SUITE_P(Of, MasterCopies, testing::Values(at::kBFloat16, at::kHalf));

TEST_P(MasterCopies, KeepSmallStepsAndFollowALoad) {
  sw::AdamW optimizer({narrow}, options);
  step(optimizer, 100);
  EXPECT_LT(narrow[0].item<double>(), 0.995);
  EXPECT_SAME(narrow, wide.to(GetParam()));
  narrow.set_data(values({5, 6, 7}).to(GetParam()));  // as torch::load does
  wide.detach().copy_(narrow.detach());
  step(optimizer, 200);
  EXPECT_SAME(narrow, wide.to(GetParam()));
}

TEST_P(MasterCopies, AreSavedWithTheOptimizer) {
  sw::AdamW first({narrow}, options);
  step(first, 7);
  std::stringstream file;
  torch::save(first, file);
  sw::AdamW second({narrow}, options);
  torch::load(second, file);
  step(second, 7);
  const auto& state = dynamic_cast<sw::AdamWParamState&>(*second.state().begin()->second);
  EXPECT_EQ(state.step(), 14);
  EXPECT_SAME(state.master(), wide);
}

}  // namespace
