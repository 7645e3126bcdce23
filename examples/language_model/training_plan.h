#pragma once

#include "dataset.h"

namespace lm {

/// What each step learns from, and at which rate. It depends only on the data and the options, so a
/// resumed run goes on as the first would have, on any layout.
class TrainingPlan {
 public:
  using Rows = std::vector<int64_t>;

  /// `text` is used if there are no `--examples`. Throws on data that does not suit the model.
  TrainingPlan(const Settings& settings, const sw::models::Config& config,
               const std::function<Tensor()>& text);

  const Dataset& training() const { return training_; }
  const std::optional<Dataset>& validation() const { return validation_; }
  int64_t steps() const { return steps_; }

  // Steps count from 0.

  /// The step's rows, longest first, so that a micro-batch has little padding.
  Rows rows_of(int64_t step) const;
  std::vector<Batch> micro_batches(int64_t step) const;
  /// The same for all of the validation data.
  std::vector<Rows> validation_rows() const;
  double rate_at(int64_t step) const;
  bool validates_after(int64_t step) const;

  /// The options that decide the batches, and the rates. Each is empty for the defaults of --text.
  std::string describe_order() const;
  std::string describe_schedule() const;

 private:
  std::vector<Rows> cut(const Rows& rows) const;

  const Settings& settings_;
  Dataset training_;
  std::optional<Dataset> validation_;
  /// If false, batches run on from the end of the text into its start, and are all full.
  bool has_epochs_;
  int64_t steps_an_epoch_;
  int64_t steps_;
  int64_t warmup_steps_;
  mutable std::pair<int64_t, Rows> order_ = {-1, {}};  // of the latest epoch
};

}  // namespace lm
