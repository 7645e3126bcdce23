#pragma once

#include <nlohmann/json.hpp>

#include <chrono>
#include <fstream>

#include "settings.h"

namespace lm {

/// Prints a line for each step and each validation, and writes it to `--log` as JSON. Only the
/// first rank does.
class Progress {
 public:
  /// `history` is what `history()` gave when the checkpoint was saved. The log starts again from
  /// that, so it never has a step twice.
  Progress(const Settings& settings, bool is_first, int64_t steps, std::string history);

  /// Throws unless the log is new, or an earlier one.
  static void check_log(const std::filesystem::path& path);

  void start_step() { step_start_ = Clock::now(); }
  /// Steps count from 1.
  void finish_step(int64_t step, double loss, double gradient_norm, double rate, int64_t tokens);
  void add_validation(int64_t step, double loss);
  /// The log's text so far.
  const std::string& history() const { return history_; }

 private:
  using Clock = std::chrono::steady_clock;
  void record(const nlohmann::ordered_json& entry);
  void write(const std::string& text);

  bool is_first_;
  int64_t steps_;
  std::string history_;
  std::filesystem::path path_;
  std::ofstream log_;
  Clock::time_point step_start_;
  std::optional<Clock::time_point> first_start_;
  int64_t steps_timed_ = 0;
};

}  // namespace lm
