// A starting point: checks a small model against one process, trains it, and saves it. A second
// run goes on from the checkpoint, on any number of ranks.
//
//   shardwise run -n 2 -- ./train layout.yaml

#include <shardwise/shardwise.h>

#include <iostream>

namespace sw = shardwise;

namespace {

constexpr int64_t kWidth = 32;
constexpr int64_t kSteps = 200;  // in each run
constexpr const char* kCheckpoint = "checkpoint";

struct Mlp : torch::nn::Module {
  explicit Mlp(const sw::Group& tensor)
      : up(register_module("up", sw::ColumnParallelLinear(kWidth, 4 * kWidth, tensor))),
        down(register_module("down", sw::RowParallelLinear(4 * kWidth, kWidth, tensor))) {}

  torch::Tensor forward(const torch::Tensor& x) { return down(torch::gelu(up(x))); }

  sw::ColumnParallelLinear up;
  sw::RowParallelLinear down;
};

std::shared_ptr<Mlp> make_model(const sw::ProcessGroupManager& groups) {
  auto model = std::make_shared<Mlp>(groups.tensor());
  model->to(groups.device());
  return model;
}

/// Every rank draws the whole batch, and each copy of the model takes its share.
torch::Tensor compute_loss(Mlp& model, const sw::ProcessGroupManager& groups) {
  const auto x = sw::split_to(torch::randn({64, kWidth}), 0, groups.data()).to(groups.device());
  const auto errors = (model.forward(x) - x.sin()).square();
  return sw::mean(errors.sum(), errors.numel(), groups.data());
}

void train(const sw::ProcessGroupManager& groups) {
  const bool prints = groups.world().rank() == 0;
  torch::manual_seed(0);
  const auto report = sw::verify(make_model, compute_loss, groups);
  if (!report.ok()) throw std::runtime_error(report.str());
  if (prints) std::cout << report;

  const auto model = make_model(groups);
  sw::sync_parameters(model, groups);
  sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(3e-3));
  int64_t step = 0;
  if (sw::has_checkpoint(kCheckpoint)) {
    step = sw::load(kCheckpoint, model, optimizer, groups).at("step").toInt();
  }
  for (const int64_t last = step + kSteps; step < last;) {
    optimizer.zero_grad();
    const auto loss = compute_loss(*model, groups);
    loss.backward();
    sw::sync_gradients(model, groups);
    sw::clip_grad_norm(model, groups, 1.0);
    optimizer.step();
    ++step;
    if ((step == 1 || step % 50 == 0) && prints)
      std::cout << "step " << step << "  loss " << loss.item<double>() << std::endl;
  }
  sw::save(kCheckpoint, model, optimizer, groups, {{"step", step}});
}

}  // namespace

int main(int argc, char** argv) try {
  const sw::MemoryPool pool;
  train(sw::ProcessGroupManager(sw::Layout::from_file(argc > 1 ? argv[1] : "layout.yaml")));
  return 0;
} catch (const std::exception& error) {
  std::cerr << "train: " << error.what() << '\n';
  return 1;
}
