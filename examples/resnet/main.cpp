// A published ResNet-18 classifies images that are split into tiles, and then trains on them.
// scripts/resnet.py downloads it and reads the pictures.
//
//   shardwise run -n 4 -- resnet WEIGHTS INPUT OUTPUT --layout configs/resnet.yaml

#include <CLI/CLI.hpp>

#include "resnet.h"

namespace {

namespace sw = shardwise;
using torch::Tensor;

struct Settings {
  std::filesystem::path weights, input, output, layout;
  int64_t steps = 0;
  double learning_rate = 0.01;
};

void run(const Settings& settings) {
  const sw::MemoryPool pool;
  const sw::ProcessGroupManager groups(sw::Layout::from_file(settings.layout));
  const auto given = sw::read_safetensors(settings.input);
  const auto input = [&](const std::string& name) {
    if (!given.contains(name)) throw sw::Error(c10::str(settings.input, " has no `", name, "`"));
    return given.at(name).to(groups.device());
  };
  const Tensor images = input("images");
  if (images.dim() != 4) throw sw::Error("give the images as [N, 3, height, width]");
  const auto split = [&](int64_t dim, const sw::Group& group) {
    return sw::Split{dim, sw::Partition::even(images.size(dim), group.size()), group};
  };
  const sw::Split samples = split(0, groups.data());
  const sw::Placement tiles = {samples, split(2, groups.group("h")), split(3, groups.group("w"))};
  const resnet::Tile own{sw::local_part(images.contiguous(at::MemoryFormat::ChannelsLast), tiles),
                         tiles};

  resnet::ResNet18 model({groups.group("tiles"), groups.group("batch")});
  for (const Tensor& x : model.parameters()) x.set_data(x.to(images.dtype()));
  for (const Tensor& x : model.buffers()) {
    if (x.is_floating_point()) x.set_data(x.to(images.dtype()));
  }
  sw::load_safetensors(settings.weights, model, groups);
  model.to(groups.device());
  model.use_channels_last();

  std::map<std::string, Tensor> results;
  {
    const torch::NoGradGuard no_grad;
    model.eval();
    results["logits"] = sw::whole_tensor(model.forward(own), {samples});
  }

  model.train();
  torch::optim::SGD optimizer(sw::parameters(model), settings.learning_rate);
  for (int64_t step = 1; step <= settings.steps; ++step) {
    const Tensor labels = sw::local_part(input("labels"), {samples});
    const Tensor sum =
        torch::cross_entropy_loss(model.forward(own), labels, {}, at::Reduction::Sum);
    const Tensor loss = sw::mean(sum, labels.numel(), groups.data());
    optimizer.zero_grad();
    loss.backward();
    sw::sync_gradients(model, groups);
    if (step == 1) {
      for (const auto& item : sw::full_gradients(model, groups)) results[item.key()] = *item;
    }
    const double norm = sw::clip_grad_norm(model, groups, 1.0);
    optimizer.step();
    results[c10::str("loss.", step)] = loss.detach();
    if (groups.world().rank() == 0)
      std::printf("step %ld  loss %.4f  gradient norm %.4f\n", step, loss.item<double>(), norm);
  }
  if (groups.world().rank() == 0) sw::write_safetensors(settings.output, results);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Classifies and trains on images that are split into tiles.");
  app.add_option("weights", settings.weights, "The model's safetensors")->required();
  app.add_option("input", settings.input, "A file of normalized `images`, and `labels` to train")
      ->required();
  app.add_option("output", settings.output, "For the logits, the losses and the first gradients")
      ->required();
  app.add_option("--layout", settings.layout)->required();
  app.add_option("--steps", settings.steps)->check(CLI::NonNegativeNumber);
  app.add_option("--learning-rate", settings.learning_rate)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  run(settings);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "resnet: %s\n", error.what());
  return 1;
}
