// Two towers learn to match pairs, with a learned temperature. The batch of 25 does not divide
// among the ranks, and every sample is compared with those of all ranks.
//
//   shardwise run -n 3 -- contrastive configs/contrastive.yaml

#include <shardwise/shardwise.h>

#include <cstdio>

namespace sw = shardwise;
namespace nn = torch::nn;

namespace {

nn::Sequential tower(int64_t inputs) {
  return nn::Sequential(nn::Linear(inputs, 32), nn::GELU(), nn::Linear(32, 8));
}

struct TwoTowers : nn::Module {
  /// `left` and `right` are this rank's pairs; there may be none.
  torch::Tensor loss(const torch::Tensor& left, const torch::Tensor& right, const sw::Group& data) {
    const auto a = left_tower->forward(left);
    const auto b = right_tower->forward(right);
    const auto batch = sw::Partition::of(a, 0, data);
    // Row i of this rank matches column offset + i of the gathered batch.
    const auto labels = torch::arange(a.size(0), a.device()) + batch.offset(data.rank());
    const auto summed = [&](const torch::Tensor& mine, const torch::Tensor& theirs) {
      // Not gather_from: the other ranks' losses depend on this rank's embeddings too.
      const auto all = sw::all_gather_with_grad(theirs, 0, data, batch);
      const auto logits = sw::cosine_similarity_matrix(mine, all) / log_temperature.exp();
      return torch::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum);
    };
    const auto forwards = summed(a, b);  // in two statements, so that all ranks gather in one order
    return sw::mean(forwards + summed(b, a), 2 * a.size(0), data);
  }

  nn::Sequential left_tower = register_module("left", tower(12));
  nn::Sequential right_tower = register_module("right", tower(20));
  torch::Tensor log_temperature = register_parameter("log_temperature", torch::tensor(-1.0));
};

void check_gradients(const sw::ProcessGroupManager& groups) {
  const auto make_model = [](const sw::ProcessGroupManager& over) {
    auto model = std::make_shared<TwoTowers>();
    model->to(over.device());
    return model;
  };
  const auto compute_loss = [](TwoTowers& model, const sw::ProcessGroupManager& over) {
    const auto pairs = sw::split_to(torch::randn({25, 32}).to(over.device()), 0, over.data());
    return model.loss(pairs.slice(1, 0, 12), pairs.slice(1, 12), over.data());
  };
  const auto report = sw::verify(make_model, compute_loss, groups);
  if (!report.ok()) throw std::runtime_error(report.str());
  if (groups.world().rank() == 0) std::fputs(report.str().c_str(), stdout);
}

void train(const sw::ProcessGroupManager& groups) {
  torch::manual_seed(0);
  const auto hidden = torch::randn({502, 6});  // each pair is two views of one hidden vector
  const auto left = hidden.mm(torch::randn({6, 12})).tanh();
  const auto right = hidden.mm(torch::randn({6, 20})) + 0.1 * torch::randn({502, 20});
  auto pairs = torch::data::datasets::TensorDataset(torch::cat({left, right}, 1))
                   .map(torch::data::transforms::Stack<torch::data::TensorExample>());
  const auto loader = torch::data::make_data_loader(
      sw::AllowEmpty(pairs), sw::DataSampler(*pairs.size(), groups.data(), /*seed=*/0), 25);

  TwoTowers model;
  model.to(groups.device());
  sw::sync_parameters(model, groups);
  const sw::DistributedDataParallel ddp(model, groups);
  sw::AdamW optimizer(sw::parameters(model), torch::optim::AdamWOptions(3e-3));
  for (int epoch = 1; epoch <= 5; ++epoch) {
    std::vector<torch::Tensor> losses;
    for (const auto& batch : *loader) {
      const auto views = batch.data.to(groups.device()).split({12, 20}, 1);
      optimizer.zero_grad();
      const auto loss = model.loss(views[0], views[1], groups.data());
      loss.backward();
      optimizer.step();
      losses.push_back(loss.detach());
    }
    if (groups.world().rank() != 0) continue;
    std::printf("epoch %d  loss %.4f  temperature %.3f\n", epoch,
                torch::stack(losses).mean().item<double>(),
                model.log_temperature.exp().item<double>());
  }
  sw::check_replicas(model, groups);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("give a layout file, such as configs/contrastive.yaml");
  const sw::ProcessGroupManager groups(sw::Layout::from_file(argv[1]));
  check_gradients(groups);
  train(groups);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "contrastive: %s\n", error.what());
  return 1;
}
