#pragma once

#include <CLI/CLI.hpp>

#include <set>

#include <shardwise/models/causal_lm.h>

namespace lm {

namespace sw = shardwise;
using Model = sw::models::CausalLM;
using torch::Tensor;

/// The command line.
struct Settings {
  std::filesystem::path folder;
  std::vector<std::string> tasks;
  std::filesystem::path layout, input, output, logits, checkpoint, exported;
  std::filesystem::path examples, validation_examples, log;
  int64_t new_tokens = 32;
  int64_t top_k = 1;
  double temperature = 1;
  double top_p = 1;
  double min_p = 0;
  double repetition_penalty = 1;
  int stream = -1;  // a socket's descriptor
  int64_t window = 128;
  int64_t batch = 4;
  int64_t steps = 5;
  int64_t save_every = 100;
  double learning_rate = 1e-4;
  int64_t epochs = 1;
  bool shuffles = false;
  std::optional<int64_t> micro_batch;
  double warmup = 0;  // steps or, below 1, a share of them
  std::string schedule = "constant";
  std::optional<double> weight_decay;
  double validation = 0;
  std::optional<int64_t> validate_every;
  sw::models::AdapterOptions lora;
  bool merges = false;
  std::string base_model;
  double memory = 0;  // of a rank, in bytes; 0 to find out
  uint64_t seed = 0;
  bool check_only = false;
  sw::models::ModelOptions options;
  std::set<std::string> given;  // the options that were typed, such as "--steps"

  bool has_task(const std::string& task) const { return std::ranges::count(tasks, task) > 0; }
  bool has_lora() const { return given.contains("--lora"); }
  int64_t rows_a_pass() const { return std::min(batch, micro_batch.value_or(batch)); }
};

/// Makes `app` parse into `settings`, and refuse an option that none of the tasks would use.
void add_options(CLI::App& app, Settings& settings);

/// The weight of the load-balancing loss in training, which is 0 for a model without experts.
double balancing_weight(const sw::models::Config& config, const Settings& settings);

/// Whether training goes through `forward_backward`. With dropout it does so on one stage too,
/// since only that draws the same masks for any number of stages.
bool runs_as_pipeline(const Settings& settings, const sw::ProcessGroupManager& groups);
/// Stages work side by side only on several micro-batches, so this cuts the batch unless the
/// options have. Returns a note for the user, or nothing.
std::string choose_micro_batch(Settings& settings, const sw::models::Config& config,
                               const sw::ProcessGroupManager& groups);

/// How the options say to choose tokens. It has no end tokens.
sw::models::Sampling sampling_of(const Settings& settings);

/// A line for each thing in `config` that an option overrides, or that limits an option.
std::vector<std::string> notes_on(const sw::models::Config& config, const Settings& settings);

}  // namespace lm
