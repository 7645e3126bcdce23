// A channels-last image model in which each rank sees one tile of each image. It learns to remove
// noise, with a shared patch convolution, a split position embedding and a tensor-parallel MLP.
//
//   shardwise run -n 8 -- tiles configs/tiles.yaml

#include <shardwise/shardwise.h>

#include <cstdio>

namespace sw = shardwise;
namespace nn = torch::nn;

namespace {

constexpr int64_t kPatch = 4;
constexpr int64_t kRows = 5;  // of patches; neither number need divide among the ranks
constexpr int64_t kColumns = 7;
constexpr int64_t kWidth = 24;

/// Splits the last two of four dimensions in whole patches, each `patch` long.
sw::Placement tiling(const sw::ProcessGroupManager& groups, int64_t patch) {
  const sw::Group& h = groups.group("h");
  const sw::Group& w = groups.group("w");
  return {{2, sw::Partition::even(kRows * patch, h.size(), kRows), h},
          {3, sw::Partition::even(kColumns * patch, w.size(), kColumns), w}};
}

struct Denoiser : nn::Module, sw::Sharded {
  explicit Denoiser(const sw::ProcessGroupManager& groups) : patches(tiling(groups, 1)) {
    // These weights see a different tile on each rank of `spatial`, so their gradients add up.
    const sw::Group& spatial = groups.group("spatial");
    const nn::Conv2d convolution(nn::Conv2dOptions(3, kWidth, kPatch).stride(kPatch));
    embed = register_module("embed", sw::SharedWeights<nn::Conv2d>(convolution, spatial));
    // Each rank has its own patches' positions, so this needs no sum.
    position = register_parameter(
        "position", sw::local_part(0.02 * torch::randn({1, kWidth, kRows, kColumns}), patches));
    nn::Sequential layers(nn::LayerNorm(std::vector{kWidth}));
    layers->push_back(sw::ColumnParallelLinear(kWidth, 4 * kWidth, groups.tensor()));
    layers->push_back(nn::GELU());
    layers->push_back(sw::RowParallelLinear(4 * kWidth, 3 * kPatch * kPatch, groups.tensor()));
    mlp = register_module("mlp", sw::SharedWeights<nn::Sequential>(layers, spatial));
  }

  std::map<std::string, sw::Placement> placements() const override {
    return {{"position", patches}};
  }

  torch::Tensor forward(const torch::Tensor& tile) {
    const auto tokens = (embed(tile) + position).permute({0, 2, 3, 1});  // free when channels-last
    return torch::pixel_shuffle(mlp->forward(tokens).permute({0, 3, 1, 2}), kPatch);
  }

  sw::Placement patches;
  sw::SharedWeights<nn::Conv2d> embed{nullptr};
  torch::Tensor position;
  sw::SharedWeights<nn::Sequential> mlp{nullptr};
};

torch::Tensor loss_on_new_images(Denoiser& model, const sw::ProcessGroupManager& groups) {
  constexpr int64_t kBatch = 6;
  sw::Placement share = tiling(groups, kPatch);
  share.push_back({0, sw::Partition::even(kBatch, groups.data().size()), groups.data()});
  const auto mine = [&](const torch::Tensor& images) {
    return sw::local_part(images.contiguous(at::MemoryFormat::ChannelsLast), share)
        .to(groups.device());
  };
  const auto clean = torch::upsample_bilinear2d(torch::randn({kBatch, 3, 4, 4}),
                                                {kRows * kPatch, kColumns * kPatch}, true);
  const auto noisy = clean + 0.5 * torch::randn_like(clean);
  const auto errors = (model.forward(mine(noisy)) - mine(clean)).square();
  return sw::mean(errors.sum(), errors.numel(), groups.group("batch"));
}

void check_gradients(const sw::ProcessGroupManager& groups) {
  const auto make_model = [](const sw::ProcessGroupManager& over) {
    auto model = std::make_shared<Denoiser>(over);
    model->to(over.device());
    return model;
  };
  const auto report = sw::verify(make_model, loss_on_new_images, groups);
  if (!report.ok()) throw std::runtime_error(report.str());
  if (groups.world().rank() == 0) std::fputs(report.str().c_str(), stdout);
}

void train(const sw::ProcessGroupManager& groups) {
  torch::manual_seed(0);
  Denoiser model(groups);
  model.to(groups.device());
  sw::sync_parameters(model, groups);
  if (groups.world().rank() == 0) std::fputs(sw::summary(model, groups).c_str(), stdout);
  sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(5e-3));

  for (int step = 1; step <= 60; ++step) {
    optimizer.zero_grad();
    const auto loss = loss_on_new_images(model, groups);
    loss.backward();
    sw::sync_gradients(model, groups);
    const double norm = sw::clip_grad_norm(model, groups, 1.0);
    optimizer.step();
    if (groups.world().rank() == 0 && (step == 1 || step % 15 == 0)) {
      std::printf("step %2d  loss %.4f  gradient norm %.4f\n", step, loss.item<double>(), norm);
    }
  }
  sw::check_replicas(model, groups);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("give a layout file, such as configs/tiles.yaml");
  const sw::ProcessGroupManager groups(sw::Layout::from_file(argv[1]));
  check_gradients(groups);
  train(groups);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "tiles: %s\n", error.what());
  return 1;
}
