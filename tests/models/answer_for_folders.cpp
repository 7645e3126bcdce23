// For families_test.py. For each of FOLDER/*/config.json, it writes what the model makes of the ids
// in FOLDER/ids.json into FOLDER/*/RANKS-CONTEXT, and its gradients there as if they were its
// weights.
//
//   answer_for_folders FOLDER CONTEXT

#include <shardwise/models/causal_lm.h>

#include <fstream>
#include <nlohmann/json.hpp>

namespace {

namespace sw = shardwise;
namespace fs = std::filesystem;
using Rows = std::vector<std::vector<int64_t>>;

torch::Tensor matrix_of(const Rows& rows) {
  std::vector<torch::Tensor> tensors;
  for (const auto& row : rows) tensors.push_back(torch::tensor(row));
  return torch::stack(tensors);
}

void answer(const fs::path& folder, const nlohmann::json& given,
            const sw::ProcessGroupManager& groups) {
  const int ranks = groups.world().size();
  const fs::path results = folder / c10::str(ranks, "-", groups.group("context").size());
  auto model = sw::models::from_pretrained(
      folder, groups, {.sequence_parallel = ranks == 3, .context_group = "context"});
  const torch::Tensor ids = matrix_of(given["ids"].get<Rows>());
  const torch::Tensor logits = sw::all_gather(model(ids), 2, groups.tensor()).cpu().contiguous();
  const auto prompts = given["prompts"].get<Rows>();
  const Rows texts =
      sw::models::generate(model, prompts, {.max_new_tokens = 12, .ignore_end_tokens = true});

  // An int8 model must come back from its own files as it was.
  auto int8 = sw::models::from_pretrained(folder, groups, {.int8 = true});
  sw::models::save_pretrained(results / "int8", int8, groups, folder);
  auto reloaded = sw::models::from_pretrained(results / "int8", groups);
  const auto int8_loss = int8->loss(ids).item<double>();

  const torch::Tensor loss = model->loss(ids, matrix_of(given["targets"].get<Rows>()));
  loss.backward();
  for (const auto& parameter : sw::parameters(model)) parameter.detach().copy_(parameter.grad());
  sw::models::save_pretrained(results, model, groups, folder);
  const nlohmann::json found = {
      {"logits", std::vector(logits.data_ptr<float>(), logits.data_ptr<float>() + logits.numel())},
      {"loss", loss.item<double>()},
      {"texts", texts},
      {"end_tokens", model->config.end_tokens},
      {"int8_losses", {int8_loss, reloaded->loss(ids).item<double>()}}};
  if (groups.world().rank() == 0) std::ofstream(results / "answers.json") << found;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("give a folder, and the ranks that split the context");
  const sw::ProcessGroupManager groups(sw::Layout{
      .tensor = sw::Layout::kAuto, .axes = {{"context", std::stoi(argv[2])}}, .share_gpus = true});
  const auto given = nlohmann::json::parse(std::ifstream(fs::path(argv[1]) / "ids.json"));
  for (const fs::path& folder : std::set<fs::path>(fs::directory_iterator(argv[1]), {})) {
    if (fs::is_directory(folder)) answer(folder, given, groups);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
