#pragma once

#include <functional>

#include "training/data_parallel/buckets.h"

namespace shardwise::detail {

/// What the copies of a model compare before they average their gradients.
struct StepState {
  std::vector<GradientKind> kinds;
  /// How many times this rank has sent all its buckets since the last comparison.
  int64_t bucket_rounds = 0;
  bool model_changed = false;
};

struct Agreement {
  StepState greatest;  // of each entry, over the ranks
  bool rounds_differ;
};

/// Compares `mine` over `data`. If backward has thrown on only some ranks, and those have gone on
/// to another step, it throws `MismatchError` and ends the job. With a `poll`, the call runs in the
/// background, and `poll` may end the wait for it by throwing.
Agreement agree_on_step(const StepState& mine, const Group& data,
                        const std::function<void()>& poll = nullptr);

}  // namespace shardwise::detail
