#pragma once

#include "shardwise/errors.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise::models::detail {

/// One rank does the step, and all throw `CheckpointError` if it fails.
template <typename Step>
void on_first_rank(const ProcessGroupManager& groups, const Step& step) {
  std::string failure;
  try {
    if (groups.world().rank() == 0) step();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  for (const Group& axis : groups.axes())
    failure = all_gather_object(failure, axis)[0].toStringRef();
  if (!failure.empty()) throw CheckpointError(failure);
}

}  // namespace shardwise::models::detail
