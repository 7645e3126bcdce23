#include "training_plan.h"

#include <numbers>
#include <numeric>

namespace lm {
namespace {

TrainingPlan::Rows longest_first(TrainingPlan::Rows rows, const Dataset& data) {
  std::ranges::stable_sort(rows, std::greater(), [&](int64_t row) { return data.length(row); });
  return rows;
}

}  // namespace

TrainingPlan::TrainingPlan(const Settings& settings, const sw::models::Config& config,
                           const std::function<Tensor()>& text)
    : settings_(settings) {
  const bool is_text = settings.examples.empty();
  training_ = is_text ? Dataset::from_text(text(), settings.window)
                      : Dataset::from_file(settings.examples, "--data", settings.window, config);
  if (settings.validation > 0) {
    validation_ = training_.split_off(settings.validation,
                                      is_text ? std::nullopt : std::optional(settings.seed));
  } else if (!settings.validation_examples.empty()) {
    validation_ = Dataset::from_file(settings.validation_examples, "--validation-data",
                                     settings.window, config);
  }
  has_epochs_ = !is_text || settings.shuffles || settings.given.contains("--epochs");
  steps_an_epoch_ = (training_.size() + settings.batch - 1) / settings.batch;
  const bool counts_epochs =
      settings.given.contains("--epochs") || (!is_text && !settings.given.contains("--steps"));
  steps_ = counts_epochs ? settings.epochs * steps_an_epoch_ : settings.steps;
  warmup_steps_ = static_cast<int64_t>(
      settings.warmup < 1 ? std::ceil(settings.warmup * static_cast<double>(steps_))
                          : settings.warmup);
}

TrainingPlan::Rows TrainingPlan::rows_of(int64_t step) const {
  const int64_t size = training_.size();
  const int64_t first = (has_epochs_ ? step % steps_an_epoch_ : step) * settings_.batch;
  Rows rows(has_epochs_ ? std::min(settings_.batch, size - first) : settings_.batch);
  const int64_t epoch = step / steps_an_epoch_;
  if (settings_.shuffles && order_.first != epoch) {
    order_ = {epoch, shuffled(size, settings_.seed, /*stream=*/epoch + 1)};
  }
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    rows[i] = settings_.shuffles ? order_.second[first + i] : (first + i) % size;
  }
  return longest_first(rows, training_);
}

std::vector<TrainingPlan::Rows> TrainingPlan::cut(const Rows& rows) const {
  std::vector<Rows> parts;
  for (const int64_t row : rows) {
    if (parts.empty() || std::ssize(parts.back()) == settings_.rows_a_pass()) parts.emplace_back();
    parts.back().push_back(row);
  }
  return parts;
}

std::vector<Batch> TrainingPlan::micro_batches(int64_t step) const {
  std::vector<Batch> batches;
  for (const Rows& rows : cut(rows_of(step))) batches.push_back(training_.batch(rows));
  return batches;
}

std::vector<TrainingPlan::Rows> TrainingPlan::validation_rows() const {
  Rows all(validation_->size());
  std::iota(all.begin(), all.end(), 0);
  return cut(longest_first(all, *validation_));
}

double TrainingPlan::rate_at(int64_t step) const {
  const auto share = [](int64_t part, int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  const double peak = settings_.learning_rate;
  if (step < warmup_steps_) return peak * share(step + 1, warmup_steps_);
  if (settings_.schedule == "constant") return peak;
  const double done = share(step - warmup_steps_, steps_ - warmup_steps_);
  return peak *
         (settings_.schedule == "linear" ? 1 - done : (1 + std::cos(std::numbers::pi * done)) / 2);
}

bool TrainingPlan::validates_after(int64_t step) const {
  const int64_t period = settings_.validate_every.value_or(steps_an_epoch_);
  return validation_ && ((step + 1) % period == 0 || step + 1 == steps_);
}

std::string TrainingPlan::describe_order() const {
  std::vector<std::string> parts;
  if (has_epochs_) parts.emplace_back(settings_.shuffles ? "shuffled epochs" : "epochs in order");
  if (settings_.validation > 0) parts.push_back(c10::str("--validation ", settings_.validation));
  if (settings_.shuffles || (settings_.validation > 0 && !settings_.examples.empty()))
    parts.push_back(c10::str("--seed ", settings_.seed));
  return c10::Join(", ", parts);
}

std::string TrainingPlan::describe_schedule() const {
  std::vector<std::string> parts;
  if (warmup_steps_ > 0) parts.push_back(c10::str(warmup_steps_, " steps of --warmup"));
  if (settings_.schedule != "constant")
    parts.push_back(c10::str("--schedule ", settings_.schedule, " over ", steps_, " steps"));
  return c10::Join(", ", parts);
}

}  // namespace lm
