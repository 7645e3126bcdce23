// Trains a small transformer on text across the ranks, then again in one process, and compares.

#include <CLI/CLI.hpp>

#include <chrono>
#include <cstdio>

#include <shardwise/models/causal_lm.h>
#include "corpus.h"

namespace sw = shardwise;
namespace fs = std::filesystem;

namespace {

struct Settings {
  fs::path layout = fs::path(SHARDWISE_SOURCE_DIR) / "configs/tensor_all.yaml";
  std::vector<fs::path> text;
  int64_t steps = 300;
  int64_t batch = 12;
  std::string prompt = "The ";
};

/// A small GPT-2 over bytes.
const sw::models::Config kShape = {.vocabulary = 256,
                                   .context = 64,
                                   .blocks = 2,
                                   .width = 128,
                                   .hidden = 512,
                                   .heads = 4,
                                   .key_value_heads = 4,
                                   .head_width = 32,
                                   .activation = "gelu",
                                   .tied = false};

struct Training {
  sw::models::CausalLM model{nullptr};
  std::vector<double> losses;
  double step_milliseconds = 0;
  int64_t parameter_bytes = 0;
};

bool is_reported(int64_t step, int64_t steps) {
  return step == 0 || step + 1 == steps || (step + 1) % std::max<int64_t>(1, steps / 8) == 0;
}

Training train(const Settings& settings, const Corpus& corpus,
               const sw::ProcessGroupManager& groups) {
  torch::manual_seed(0);
  Training run;
  run.model = sw::models::CausalLM(kShape, groups);
  for (const auto& table : {run.model->tokens->weight, run.model->positions->weight}) {
    table.detach().mul_(0.1);  // the stock scale of 1 would drown the blocks' outputs
  }
  run.model->to(groups.device());
  sw::sync_parameters(run.model, groups);
  for (const auto& parameter : sw::parameters(run.model)) {
    run.parameter_bytes += parameter.numel() * parameter.element_size();
  }
  sw::AdamW optimizer(sw::parameters(run.model), torch::optim::AdamWOptions(3e-3));
  optimizer.shard_state(run.model, groups);

  const auto start = std::chrono::steady_clock::now();
  for (int64_t step = 0; step < settings.steps; ++step) {
    optimizer.zero_grad();
    const auto loss = run.model->loss(corpus.batch(step, settings.batch));
    loss.backward();
    sw::sync_gradients(run.model, groups);
    optimizer.step();
    run.losses.push_back(loss.item<double>());
    if (groups.world().rank() == 0 && is_reported(step, settings.steps)) {
      std::printf("  step %4ld/%ld  loss %.4f\n", step + 1, settings.steps, run.losses.back());
    }
  }
  const std::chrono::duration<double, std::milli> elapsed =
      std::chrono::steady_clock::now() - start;
  run.step_milliseconds = elapsed.count() / static_cast<double>(settings.steps);
  return run;
}

std::string generate(sw::models::CausalLM& model, const Settings& settings) {
  std::vector<int64_t> prompt = {'\n'};
  for (const unsigned char byte : settings.prompt) prompt.push_back(byte);
  std::string text = settings.prompt;
  const auto on_token = [&](int64_t, int64_t byte) {
    const bool is_control = (byte < ' ' && byte != '\n' && byte != '\t') || byte == 127;
    text += is_control ? '?' : static_cast<char>(byte);
    prompt.push_back(byte);
  };
  // The context is short, so each round goes on from the latest half of it.
  const int64_t half = kShape.context / 2;
  for (uint64_t round = 0; round < 8; ++round) {
    prompt.erase(prompt.begin(), prompt.end() - std::min(std::ssize(prompt), half));
    sw::models::generate(model, {prompt},
                         {.max_new_tokens = half, .temperature = 0.6, .top_k = 20, .seed = round},
                         on_token);
  }
  return text;
}

void report(const Training& split, const Training& single, const torch::Tensor& bytes_by_rank) {
  const auto steps = std::ssize(split.losses);
  std::printf("\n  step   loss on %ld ranks   loss in one process\n", bytes_by_rank.numel());
  for (int64_t step = 0; step < steps; ++step) {
    if (!is_reported(step, steps)) continue;
    std::printf("  %4ld   %15.4f   %19.4f\n", step + 1, split.losses[step], single.losses[step]);
  }
  std::printf("\nParameter bytes: %ld in one process\n", single.parameter_bytes);
  for (int64_t rank = 0; rank < bytes_by_rank.numel(); ++rank) {
    const auto bytes = bytes_by_rank[rank].item<int64_t>();
    std::printf("  rank %ld: %ld (%ld%%)\n", rank, bytes, 100 * bytes / single.parameter_bytes);
  }
  std::printf("Step time: %.1f ms, against %.1f ms in one process (threads in each process: %d)\n",
              split.step_milliseconds, single.step_milliseconds, torch::get_num_threads());
  std::printf("CPU kernels: %s\n", sw::cpu_kernels().c_str());
}

void run_demo(const Settings& settings) {
  const Corpus corpus(settings.text, kShape.context + 1);
  const sw::ProcessGroupManager groups(sw::Layout::from_file(settings.layout));
  const bool first = groups.world().rank() == 0;
  if (first) {
    std::printf("Training on %ld bytes of text with %d ranks (data %d x tensor %d) on %s\n",
                corpus.size(), groups.world().size(), groups.data().size(), groups.tensor().size(),
                groups.device().str().c_str());
    const sw::Group& busiest = groups.tensor().size() > 1 ? groups.tensor() : groups.world();
    std::printf("Transport: %s\n", busiest.backend().c_str());
  }
  torch::manual_seed(0);
  const auto check = sw::verify(
      [](const sw::ProcessGroupManager& over) {
        sw::models::CausalLM model(kShape, over);
        model->to(over.device());
        return model;
      },
      [&](sw::models::CausalLM& model, const auto&) {
        return model->loss(corpus.batch(0, settings.batch));
      },
      groups);
  if (!check.ok()) throw std::runtime_error(check.str());
  if (first) std::fputs(check.str().c_str(), stdout);
  Training split = train(settings, corpus, groups);
  const std::string sample = generate(split.model, settings);
  const auto bytes = sw::all_gather(torch::tensor({split.parameter_bytes}), 0, groups.world());
  if (!first) return;

  std::printf("The same training in one process\n");
  report(split, train(settings, corpus, sw::ProcessGroupManager::alone({}, groups.device())),
         bytes);
  std::printf("\nSample:\n%s\n", sample.c_str());
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app(
      "Trains a byte-level transformer across the ranks, and compares it with one process.");
  app.add_option("text,--text", settings.text,
                 "Text files or folders (default: this project's docs and sources)")
      ->check(CLI::ExistingPath);
  app.add_option("--layout", settings.layout, "A layout file (default: configs/tensor_all.yaml)");
  app.add_option("--steps", settings.steps)->check(CLI::Range(1, 1'000'000))->capture_default_str();
  app.add_option("--prompt", settings.prompt, "How the sample starts")->capture_default_str();
  CLI11_PARSE(app, argc, argv);
  if (settings.text.empty()) {
    for (const char* part :
         {"README.md", "docs", "include", "src", "parallel", "layers", "training"}) {
      settings.text.push_back(fs::path(SHARDWISE_SOURCE_DIR) / part);
    }
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const sw::MemoryPool pool;
  run_demo(settings);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "demo: %s\n", error.what());
  return 1;
}
