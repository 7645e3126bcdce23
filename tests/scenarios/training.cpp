#include <fstream>

#include "scenarios/scenario.h"

namespace {

// FILE: trains as tests/training/data_parallel/pytorch_ddp.py does, and writes what that needs to
// check it.
SCENARIO(train_for_pytorch) {
  namespace nn = torch::nn;
  const sw::ProcessGroupManager groups(layout);
  torch::manual_seed(groups.world().rank());
  nn::Sequential model(nn::Linear(6, 17), nn::Tanh(), nn::LayerNorm(std::vector<int64_t>{17}),
                       nn::Linear(17, 2));
  model->to(torch::kDouble);
  sw::sync_parameters(model, groups);
  const auto x = torch::randn({10, 4, 6}, torch::kDouble);  // [step, sample, feature]
  const auto y = torch::randn({10, 4, 2}, torch::kDouble);
  c10::Dict<std::string, torch::Tensor> record;
  record.insert("x", x);
  record.insert("y", y);
  for (const auto& item : sw::full_state(model, groups))
    record.insert("first " + item.key(), *item);

  const sw::DistributedDataParallel ddp(model, groups, /*bucket_bytes=*/256);
  sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(0.01));
  for (int step = 0; step < 10; ++step) {
    optimizer.zero_grad();
    torch::mse_loss(model->forward(x[step]), y[step]).backward();
    record.insert(c10::str("gradient ", step), model->parameters()[0].grad().clone());
    optimizer.step();
  }
  for (const auto& item : sw::full_state(model, groups)) record.insert("last " + item.key(), *item);
  const auto bytes = torch::pickle_save(record);
  std::ofstream(c10::str(arguments.at(0), groups.world().rank()), std::ios::binary)
      .write(bytes.data(), std::ssize(bytes));
}

}  // namespace
