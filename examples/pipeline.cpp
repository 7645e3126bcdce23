// Four residual blocks learn the sine, on pipeline stages. The losses are the same on any layout.
//
//   shardwise run -n 2 -- pipeline configs/pipeline2.yaml

#include <shardwise/shardwise.h>

#include <iostream>

namespace sw = shardwise;
namespace nn = torch::nn;
using Tensors = std::vector<torch::Tensor>;

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("give a layout file, such as configs/pipeline2.yaml");
  const sw::ProcessGroupManager groups(sw::Layout::from_file(argv[1]));
  torch::manual_seed(0);

  // Every rank builds the whole model, and lists all of its layers.
  nn::Module model;
  std::vector<sw::PipelineLayer> layers;
  for (int i = 0; i < 4; ++i) {
    const std::string name = "block" + std::to_string(i);
    const auto block = model.register_module(
        name, nn::Sequential(nn::LayerNorm(std::vector<int64_t>{16}),
                             sw::ColumnParallelLinear(16, 64, groups.tensor()), nn::GELU(),
                             sw::RowParallelLinear(64, 16, groups.tensor())));
    const auto forward = [block, i](const Tensors& inputs, const sw::MicroBatch& batch) {
      const torch::Tensor& x = i == 0 ? batch.tensors[0] : inputs[0];
      return Tensors{x + block->forward(x)};
    };
    layers.push_back({{name}, forward});
  }
  const auto loss_sum = [](const Tensors& inputs, const sw::MicroBatch& batch) {
    return Tensors{(inputs[0] - batch.tensors[1]).square().sum()};
  };
  layers.push_back({{}, loss_sum, /*cost=*/0});

  const sw::Pipeline pipeline(model, layers, groups);  // frees the other stages' blocks
  model.to(groups.device());
  sw::sync_parameters(model, groups);
  sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(3e-3));

  for (int step = 0; step <= 100; ++step) {
    const torch::Tensor samples = torch::randn({64, 16});  // the same on every rank
    std::vector<sw::MicroBatch> micro_batches;
    for (const torch::Tensor& rows : samples.chunk(8)) {
      const torch::Tensor x = sw::split_to(rows, 0, groups.data()).to(groups.device());
      micro_batches.push_back({{x, x.sin()}});  // the inputs and the targets
    }
    optimizer.zero_grad();
    const auto loss = pipeline.forward_backward(micro_batches, sw::StepCount{samples.numel()});
    sw::sync_gradients(model, groups);
    optimizer.step();
    if (groups.world().rank() == 0 && step % 20 == 0)
      std::cout << "step " << step << "  loss " << loss.item<double>() << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "pipeline: " << error.what() << '\n';
  return 1;
}
