#pragma once

#include <CLI/CLI.hpp>

#include <set>

#include "model.h"

namespace lm {

/// The command line.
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
  bool check_only = false;
  Options options;
  std::set<std::string> given;  // the options that were typed, such as "--steps"
};

/// Makes `app` parse into `settings`, and refuse an option that none of the tasks would use.
void add_options(CLI::App& app, Settings& settings);

/// A line for each thing in `config` that an option overrides, or that limits an option.
std::vector<std::string> notes_on(const Config& config, const Settings& settings);

}  // namespace lm
