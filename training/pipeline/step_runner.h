#pragma once

#include "schedule/schedule.h"
#include "training/pipeline/stage.h"

namespace shardwise::detail {

/// Runs this stage's part of a schedule. `key` is the same on all stages, and seeds the layers.
/// Backward starts from `loss_grad` at each micro-batch's loss. On the last stage it returns the
/// last layer's outputs for each micro-batch.
std::vector<std::vector<at::Tensor>> run_schedule(const Stage& stage, ScheduleKind kind,
                                                  const std::vector<MicroBatch>& batches,
                                                  uint64_t key, double loss_grad);

}  // namespace shardwise::detail
