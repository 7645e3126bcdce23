#include "progress.h"

#include <cstdio>

namespace lm {

void Progress::check_log(const std::filesystem::path& path) {
  if (path.empty()) return;
  create_directories(absolute(path).parent_path());
  std::string start(8, '\0');
  if (is_regular_file(path) && file_size(path) > 0 &&
      (!std::ifstream(path).read(start.data(), std::ssize(start)) || start != "{\"step\":")) {
    throw std::runtime_error("--log " + path.string() +
                             " holds something other than a log; give another file");
  }
  if (!std::ofstream(path, std::ios::app))
    throw std::runtime_error("cannot write --log " + path.string());
}

Progress::Progress(const Settings& settings, bool is_first, int64_t steps, std::string history)
    : is_first_(is_first), steps_(steps), history_(std::move(history)), path_(settings.log) {
  if (!is_first || path_.empty()) return;
  log_.open(path_);
  write(history_);
}

void Progress::write(const std::string& text) {
  if (!log_.is_open() || log_ << text << std::flush) return;
  // The training is worth more than its log, which the checkpoint has too.
  std::fprintf(stderr, "note: cannot write --log %s, so it ends here\n", path_.c_str());
  log_.close();
}

void Progress::record(const nlohmann::ordered_json& entry) {
  const std::string line = entry.dump() + "\n";
  history_ += line;
  write(line);
}

void Progress::finish_step(int64_t step, double loss, double gradient_norm, double rate,
                           int64_t tokens) {
  if (!is_first_) return;
  const auto seconds_since = [now = Clock::now()](Clock::time_point start) {
    return std::chrono::duration<double>(now - start).count();
  };
  if (!first_start_) first_start_ = step_start_;
  const double seconds = seconds_since(step_start_);
  const double speed = static_cast<double>(tokens) / seconds;
  const int64_t left =
      std::llround(seconds_since(*first_start_) / static_cast<double>(++steps_timed_) *
                   static_cast<double>(steps_ - step));
  std::printf("step %ld  loss %.4f  rate %.2e  %.0f tokens a second  %ld:%02ld:%02ld left\n", step,
              loss, rate, speed, left / 3600, left / 60 % 60, left % 60);
  record({{"step", step},
          {"loss", loss},
          {"learning_rate", rate},
          {"gradient_norm", gradient_norm},
          {"tokens", tokens},
          {"tokens_per_second", speed}});
}

void Progress::add_validation(int64_t step, double loss) {
  if (!is_first_) return;
  std::printf("validation loss %.4f at step %ld\n", loss, step);
  record({{"step", step}, {"validation_loss", loss}});
}

}  // namespace lm
