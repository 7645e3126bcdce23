#include "checkpointer.h"

#include <cstdio>

namespace lm {

Checkpointer::Checkpointer(Model& model, sw::AdamW& optimizer,
                           const sw::ProcessGroupManager& groups, const Settings& settings)
    : model_(model), optimizer_(optimizer), groups_(groups), settings_(settings) {
  run_ = {{"batch", settings.batch}, {"window", settings.window}};
}

int64_t Checkpointer::resume() {
  if (settings_.checkpoint.empty()) return 0;
  // Saving at once shows a folder that cannot be used before any work is done.
  if (!sw::has_checkpoint(settings_.checkpoint)) {
    save(0);
    return 0;
  }
  const auto saved = sw::load(settings_.checkpoint, model_, optimizer_, groups_);
  check_same_run(saved);
  const int64_t step = saved.at("step").toInt();
  optimizer_.param_groups()[0].options().set_lr(settings_.learning_rate);
  if (groups_.world().rank() == 0) std::printf("resuming after step %ld\n", step);
  return step;
}

void Checkpointer::save(int64_t steps_done) const {
  if (settings_.checkpoint.empty()) return;
  sw::CheckpointValues values = run_;
  values["step"] = steps_done;
  sw::save(settings_.checkpoint, model_, optimizer_, groups_, values);
}

void Checkpointer::check_same_run(const sw::CheckpointValues& saved) const {
  if (saved.at("batch") != run_.at("batch") || saved.at("window") != run_.at("window")) {
    throw std::runtime_error(c10::str("the checkpoint was saved with --batch ", saved.at("batch"),
                                      " and --window ", saved.at("window"),
                                      "; give the same, or another folder"));
  }
}

}  // namespace lm
