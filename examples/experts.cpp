// A mixture of five experts learns the sine. The ranks split the tokens and the experts, and the
// losses are the same on any number of them.
//
//   shardwise run -n 3 -- experts

#include <shardwise/shardwise.h>

#include <iostream>

namespace sw = shardwise;
namespace nn = torch::nn;

int main() try {
  const sw::ProcessGroupManager groups(sw::Layout::from_yaml("parallel: {axes: {expert: auto}}"));
  const sw::Group& group = groups.group("expert");
  torch::manual_seed(0);

  const int64_t count = 5;
  nn::Module model;
  sw::Linear router = model.register_module("router", sw::Linear(8, count));
  sw::ExpertLinear up =
      model.register_module("up", sw::ExpertLinear(count, nn::LinearOptions(8, 32), group));
  sw::ExpertLinear down =
      model.register_module("down", sw::ExpertLinear(count, nn::LinearOptions(32, 8), group));
  model.to(groups.device());
  sw::share_weights(model, group);  // sums the router's gradient, and leaves the experts alone
  sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(1e-2));

  const auto run_experts = [&](const torch::Tensor& rows, const sw::Partition& by_expert) {
    return down(torch::gelu(up(rows, by_expert)), by_expert);
  };
  for (int step = 0; step <= 100; ++step) {
    const torch::Tensor x = sw::split_to(torch::randn({256, 8}), 0, group).to(groups.device());
    const torch::Tensor probabilities = router(x).softmax(1);
    const auto [weights, choices] = probabilities.topk(2);
    const torch::Tensor y = sw::route_to_experts(x, choices, weights, count, group, run_experts);

    const torch::Tensor errors = (y - x.sin()).square();
    const torch::Tensor loss = sw::mean(errors.sum(), errors.numel(), group) +
                               0.01 * sw::load_balancing_loss(probabilities, choices, group);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (groups.world().rank() == 0 && step % 20 == 0)
      std::cout << "step " << step << "  loss " << loss.item<double>() << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "experts: " << error.what() << '\n';
  return 1;
}
