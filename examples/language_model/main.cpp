// Generates with, scores and fine-tunes a published language model on any number of ranks. It works
// on token ids; scripts/language_model.py turns text into those and back.

#include <nlohmann/json.hpp>

#include <cmath>
#include <cstdio>
#include <fstream>

#include "finetune.h"
#include "generator.h"
#include "memory_check.h"

namespace {

namespace sw = shardwise;
using Json = nlohmann::json;
using lm::Settings;
using torch::Tensor;

sw::Layout read_layout(const std::filesystem::path& path) {
  sw::Layout layout = sw::Layout::from_file(path);
  if (!layout.plan.empty()) {
    throw std::runtime_error(
        path.string() +
        " has a `plan`, but this program chooses how to split each layer; remove that section");
  }
  return layout;
}

class Runner {
 public:
  explicit Runner(const Settings& settings)
      : settings_(settings),
        input_(Json::parse(std::ifstream(settings.input))),
        groups_(read_layout(settings.layout)) {
    if (settings.has_task("finetune")) plan_training();
    model_ = sw::models::from_pretrained(settings.folder, groups_, settings.options);
    for (const std::string& note : lm::notes_on(model_->config, settings)) print_note(note);
    if (const int used = model_->tensor.size() * model_->pipeline.size() * model_->context.size();
        used < groups_.model().size()) {
      print_note(
          "the ranks of an axis under the layout's `axes` all do the same work; --context-group "
          "makes them split each sequence");
    }
    settings_.window = std::min(settings.window, model_->config.context);
    torch::manual_seed(settings.seed);
  }

  bool is_first() const { return groups_.world().rank() == 0; }

  Json generate(const Json& earlier_results) {
    lm::Generator generator(model_, settings_);
    if (settings_.stream < 0) {
      const Json request = {{"prompts", Json::array({ids_of("prompt")})},
                            {"stops", ids_of("stops")}};
      return generator.answer(request, nullptr)[0];
    }
    lm::Stream stream(settings_.stream, groups_);
    generator.serve(stream, earlier_results);
    return nullptr;
  }

  /// The mean loss over the text, read in windows that overlap by one token.
  Json score() {
    const torch::NoGradGuard no_grad;
    model_->eval();
    const Tensor ids = text();
    const int64_t whole_windows = (ids.numel() - 1) / settings_.window;
    std::vector<Tensor> batches;
    if (whole_windows > 0)
      batches = ids.unfold(0, settings_.window + 1, settings_.window).split(settings_.batch);
    const Tensor rest = ids.slice(0, whole_windows * settings_.window);
    if (rest.numel() > 1) batches.push_back(rest.unsqueeze(0));
    double sum = 0;
    for (const Tensor& batch : batches) {
      sum += model_->loss(batch).item<double>() * static_cast<double>(batch.slice(1, 1).numel());
    }
    if (!settings_.logits.empty()) write_logits(ids.slice(0, 0, settings_.window));
    // JSON has no way to write such a result.
    if (!std::isfinite(sum)) throw std::runtime_error(c10::str("the loss is not finite: ", sum));
    return sum / static_cast<double>(ids.numel() - 1);
  }

  Json finetune() {
    const lm::FinetuneResult result = lm::finetune(model_, *plan_, groups_, settings_);
    stop_signal_ = result.signal;
    return result.losses;
  }
  /// The signal that has stopped the training, or 0.
  int stop_signal() const { return stop_signal_; }

  /// Compares one batch's loss and gradients with those of one process.
  Json verify() {
    const Tensor batch = text().slice(0, 0, settings_.window + 1).repeat({settings_.batch, 1});
    sw::models::ModelOptions options = settings_.options;
    options.dtype = torch::kFloat;
    const auto make = [&](const sw::ProcessGroupManager& over) {
      return sw::models::from_pretrained(settings_.folder, over, options);
    };
    const auto loss = [&](lm::Model& model, const auto&) { return model->loss(batch); };
    const auto step = [&](lm::Model& model, const auto&) {
      std::vector<sw::models::TokenBatch> halves;
      for (const Tensor& rows : batch.chunk(2))
        halves.push_back({rows.slice(1, 0, -1), rows.slice(1, 1)});
      return model->forward_backward(halves);
    };
    const auto report = groups_.pipeline().size() > 1 ? sw::verify_step(make, step, groups_)
                                                      : sw::verify(make, loss, groups_);
    if (!report.ok()) throw std::runtime_error(report.str());
    return report.str();
  }

 private:
  void print_note(const std::string& note) const {
    if (is_first() && !note.empty()) std::fprintf(stderr, "note: %s\n", note.c_str());
  }

  void plan_training() {
    const auto config =
        sw::models::Config::from_file(sw::models::base_folder(settings_.folder) / "config.json");
    settings_.window = std::min(settings_.window, config.context);
    lm::check_finetune(config, settings_);
    print_note(lm::choose_micro_batch(settings_, config, groups_));
    plan_.emplace(settings_, config, [this] { return text(); });
    lm::check_memory(config, *plan_, settings_, groups_);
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
  std::optional<lm::TrainingPlan> plan_;
  lm::Model model_{nullptr};
  int stop_signal_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Generates with, scores and fine-tunes a language model.");
  lm::add_options(app, settings);
  CLI11_PARSE(app, argc, argv);
  if (settings.check_only) return 0;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  std::optional<sw::MemoryPool> pool;
  Runner runner(settings);
  // The pool would keep what loading frees, and generation makes hardly any tensors.
  if (settings.tasks != std::vector<std::string>{"generate"}) pool.emplace();
  Json results = Json::array();
  for (const std::string& task : settings.tasks) {
    results.push_back(task == "generate" ? runner.generate(results)
                      : task == "score"  ? runner.score()
                      : task == "verify" ? runner.verify()
                                         : runner.finetune());
    if (runner.stop_signal() != 0) return 128 + runner.stop_signal();
  }
  if (runner.is_first() && !(std::ofstream(settings.output) << results << std::flush)) {
    throw std::runtime_error("cannot write " + settings.output.string());
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "language_model: %s\n", error.what());
  return 1;
}
