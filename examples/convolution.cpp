// Two convolutions learn one step of diffusion on a periodic grid, whose rows the ranks split. The
// losses are the same on any number of ranks.
//
//   shardwise run -n 3 -- convolution

#include <shardwise/shardwise.h>

#include <iostream>

namespace sw = shardwise;
namespace nn = torch::nn;

int main() try {
  const sw::ProcessGroupManager groups(sw::Layout::from_yaml("parallel: {axes: {rows: auto}}"));
  const sw::Group& rows = groups.group("rows");
  torch::manual_seed(0);

  nn::Module model;
  const auto wide = nn::Conv2dOptions(1, 8, 3).padding(1).padding_mode(torch::kCircular);
  sw::Conv2d first = model.register_module("first", sw::Conv2d(wide, rows));
  sw::Conv2d second = model.register_module("second", sw::Conv2d(nn::Conv2dOptions(8, 1, 1), rows));
  model.to(groups.device());
  sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(1e-2));

  const sw::Placement tiles = {{2, sw::Partition::even(31, rows.size()), rows}};
  for (int step = 0; step <= 100; ++step) {
    const torch::Tensor now = torch::randn({4, 1, 31, 40});  // the same on every rank
    const torch::Tensor next =
        (now.roll(1, 2) + now.roll(-1, 2) + now.roll(1, 3) + now.roll(-1, 3)) / 4;
    const torch::Tensor x = sw::local_part(now, tiles).to(groups.device());

    const sw::Placement hidden = first->output_placement(tiles);
    const torch::Tensor y = second(torch::gelu(first(x, tiles)), hidden);
    const torch::Tensor targets = sw::local_part(next, second->output_placement(hidden));
    const torch::Tensor errors = (y - targets.to(groups.device())).square();
    const torch::Tensor loss = sw::mean(errors.sum(), errors.numel(), rows);
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    if (groups.world().rank() == 0 && step % 20 == 0)
      std::cout << "step " << step << "  loss " << loss.item<double>() << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "convolution: " << error.what() << '\n';
  return 1;
}
