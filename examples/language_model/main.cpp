// Generates with, scores and fine-tunes a published GPT-2 or Llama on any number of ranks. It works
// on token ids; scripts/language_model.py turns text into those and back.

#include <unistd.h>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <cstdio>
#include <fstream>

#include "model.h"

namespace {

namespace sw = shardwise;
using Json = nlohmann::json;
using torch::Tensor;

struct Settings {
  std::filesystem::path folder;
  std::vector<std::string> tasks;
  std::filesystem::path layout, input, output, logits, checkpoint, exported;
  int64_t new_tokens = 32;
  int64_t top_k = 1;
  double temperature = 1;
  int64_t window = 128;
  int64_t batch = 4;
  int64_t steps = 5;
  int64_t save_every = 100;
  double learning_rate = 1e-4;
  uint64_t seed = 0;
  bool bfloat16 = false;
  lm::Options options;
};

class Runner {
 public:
  explicit Runner(const Settings& settings)
      : settings_(settings),
        input_(Json::parse(std::ifstream(settings.input))),
        groups_(sw::Layout::from_file(settings.layout)),
        model_(lm::load_model(settings.folder, groups_, settings.options)),
        window_(std::min(settings.window, model_->config.context)) {
    if (settings.bfloat16) model_->to(torch::kBFloat16);
    torch::manual_seed(settings.seed);
  }

  bool is_first() const { return groups_.world().rank() == 0; }

  Json generate() {
    model_->eval();
    return model_->generate(ids_of("prompt"), settings_.new_tokens, settings_.top_k,
                            settings_.temperature, ids_of("stops"));
  }

  /// The mean loss over the text, read in windows that overlap by one token.
  Json score() {
    const torch::NoGradGuard no_grad;
    model_->eval();
    const Tensor ids = text();
    const int64_t whole_windows = (ids.numel() - 1) / window_;
    std::vector<Tensor> batches;
    if (whole_windows > 0) batches = ids.unfold(0, window_ + 1, window_).split(settings_.batch);
    const Tensor rest = ids.slice(0, whole_windows * window_);
    if (rest.numel() > 1) batches.push_back(rest.unsqueeze(0));
    double sum = 0;
    for (const Tensor& batch : batches) {
      sum += model_->loss(batch).item<double>() * static_cast<double>(batch.slice(1, 1).numel());
    }
    if (!settings_.logits.empty()) write_logits(ids.slice(0, 0, window_));
    return sum / static_cast<double>(ids.numel() - 1);
  }

  /// Each step's loss. Steps take the text's windows in order, and start again at its end.
  Json finetune() {
    if (!settings_.exported.empty()) check_export_folder();
    model_->train();
    const Tensor ids = text();
    const int64_t length = std::min(window_, ids.numel() - 1);
    const Tensor windows = ids.unfold(0, length + 1, length);
    const sw::DistributedDataParallel ddp(model_, groups_);
    sw::AdamW optimizer(sw::parameters(model_),
                        torch::optim::AdamWOptions(settings_.learning_rate));
    Json losses = Json::array();
    for (int64_t step = resume(optimizer); step < settings_.steps; ++step) {
      const Tensor rows =
          (torch::arange(settings_.batch) + step * settings_.batch) % windows.size(0);
      const Tensor loss = model_->loss(windows.index_select(0, rows));
      loss.backward();
      sw::clip_grad_norm(model_, groups_, 1.0);
      optimizer.step();
      optimizer.zero_grad();
      losses.push_back(loss.item<double>());
      if (is_first()) std::printf("step %ld  loss %.4f\n", step + 1, loss.item<double>());
      const bool due = (step + 1) % settings_.save_every == 0 || step + 1 == settings_.steps;
      if (due && !settings_.checkpoint.empty()) {
        sw::save(settings_.checkpoint, model_, optimizer, groups_, progress(step + 1));
      }
    }
    if (!settings_.exported.empty())
      lm::export_model(settings_.exported, model_, groups_, settings_.folder);
    return losses;
  }

  /// Compares one batch's loss and gradients with those of one process.
  Json verify() {
    const Tensor batch = text().slice(0, 0, window_ + 1).repeat({settings_.batch, 1});
    const auto report = sw::verify(
        [&](const sw::ProcessGroupManager& over) {
          return lm::load_model(settings_.folder, over, settings_.options);
        },
        [&](lm::Model& model, const auto&) { return model->loss(batch); }, groups_);
    if (!report.ok()) throw std::runtime_error(report.str());
    return report.str();
  }

 private:
  sw::CheckpointValues progress(int64_t step) const {
    return {{"step", step}, {"batch", settings_.batch}, {"window", window_}};
  }

  /// So that no training is lost to a folder that cannot take its result.
  void check_export_folder() const {
    namespace fs = std::filesystem;
    const fs::path& folder = settings_.exported;
    fs::create_directories(folder);
    std::error_code absent;
    if (access(folder.c_str(), W_OK) != 0 || fs::equivalent(folder, settings_.checkpoint, absent) ||
        fs::equivalent(folder, settings_.folder) || fs::exists(folder / "model.safetensors")) {
      throw std::runtime_error("cannot export to " + folder.string() +
                               "; give a writable folder that holds no other model or checkpoint");
    }
  }

  /// The number of steps that the checkpoint has behind it, if there is one.
  int64_t resume(sw::AdamW& optimizer) {
    if (settings_.checkpoint.empty()) return 0;
    // Saving at once shows a folder that cannot be used before any work is done.
    if (!sw::has_checkpoint(settings_.checkpoint)) {
      sw::save(settings_.checkpoint, model_, optimizer, groups_, progress(0));
      return 0;
    }
    const auto saved = sw::load(settings_.checkpoint, model_, optimizer, groups_);
    const int64_t step = saved.at("step").toInt();
    if (saved != progress(step)) {
      throw std::runtime_error(c10::str("the checkpoint was saved with --batch ", saved.at("batch"),
                                        " and --window ", saved.at("window"),
                                        "; give the same, or another folder"));
    }
    optimizer.param_groups()[0].options().set_lr(settings_.learning_rate);
    if (is_first()) std::printf("resuming after step %ld\n", step);
    return step;
  }

  std::vector<int64_t> ids_of(const char* key) const {
    return input_.value(key, std::vector<int64_t>{});
  }

  Tensor text() const {
    const auto ids = ids_of("text");
    if (ids.size() < 2) throw std::runtime_error("the text has fewer than 2 tokens; give more");
    return torch::tensor(ids);
  }

  void write_logits(const Tensor& ids) {
    const Tensor part = model_(ids.unsqueeze(0).to(groups_.device()))[0];
    const Tensor whole = sw::gather(part, 1, 0, groups_.tensor());
    if (!is_first()) return;
    const auto bytes = torch::pickle_save(whole.cpu());
    std::ofstream file(settings_.logits, std::ios::binary);
    if (!file.write(bytes.data(), std::ssize(bytes)).flush()) {
      throw std::runtime_error("cannot write " + settings_.logits.string());
    }
  }

  Settings settings_;
  Json input_;
  sw::ProcessGroupManager groups_;
  lm::Model model_;
  int64_t window_;
};

void add_options(CLI::App& app, Settings& settings) {
  app.option_defaults()->always_capture_default();
  app.add_option("folder", settings.folder, "With config.json and safetensors")->required();
  app.add_option("tasks", settings.tasks, "Done in the order given")
      ->required()
      ->check(CLI::IsMember({"generate", "score", "finetune", "verify"}));
  app.add_option("--layout", settings.layout)->required();
  app.add_option("--input", settings.input, R"(JSON with the ids of "prompt", "text" and "stops")")
      ->required()
      ->check(CLI::ExistingFile);
  app.add_option("--output", settings.output, "For a JSON list of each task's result")->required();
  app.add_option("--logits", settings.logits, "score: save the first window's, for torch.load");
  app.add_option("--new-tokens", settings.new_tokens)->check(CLI::PositiveNumber);
  app.add_option("--top-k", settings.top_k, "1 is greedy")->check(CLI::PositiveNumber);
  app.add_option("--temperature", settings.temperature)->check(CLI::PositiveNumber);
  app.add_option("--window", settings.window, "Tokens in a row of a batch")
      ->check(CLI::PositiveNumber);
  app.add_option("--batch", settings.batch, "Rows on all ranks together")
      ->check(CLI::PositiveNumber);
  app.add_option("--steps", settings.steps)->check(CLI::PositiveNumber);
  app.add_option("--checkpoint", settings.checkpoint,
                 "finetune: a folder to save to, and to resume from");
  app.add_option("--save-every", settings.save_every, "Steps between saves")
      ->check(CLI::PositiveNumber);
  app.add_option("--export", settings.exported,
                 "finetune: a folder for the result, for transformers");
  app.add_option("--learning-rate", settings.learning_rate)->check(CLI::NonNegativeNumber);
  app.add_option("--dropout", settings.options.dropout)->check(CLI::Range(0.0, 1.0));
  app.add_option("--seed", settings.seed);
  app.add_flag("--sequence-parallel", settings.options.sequence_parallel);
  app.add_flag("--recompute", settings.options.recompute, "Keep no block's activations");
  app.add_flag("--bfloat16", settings.bfloat16, "Use 16-bit weights");
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Generates with, scores and fine-tunes a GPT-2 or Llama model.");
  add_options(app, settings);
  CLI11_PARSE(app, argc, argv);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  const sw::MemoryPool pool;
  Runner runner(settings);
  Json results = Json::array();
  for (const std::string& task : settings.tasks) {
    results.push_back(task == "generate" ? runner.generate()
                      : task == "score"  ? runner.score()
                      : task == "verify" ? runner.verify()
                                         : runner.finetune());
  }
  if (runner.is_first() && !(std::ofstream(settings.output) << results << std::flush)) {
    throw std::runtime_error("cannot write " + settings.output.string());
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "language_model: %s\n", error.what());
  return 1;
}
