#pragma once

#include <functional>

#include "shardwise/parallel/process_group_manager.h"

// Steps that the whole job takes together. They go axis by axis, since connecting the world group
// of a large job is costly.
namespace shardwise::detail {

/// Starts a save or load. It detects at once if some ranks are making another call instead.
void barrier_on_all_axes(const ProcessGroupManager& groups);

/// Runs `step`, which must not communicate. If it throws on any rank, all throw `CheckpointError`.
void on_all_ranks(const ProcessGroupManager& groups, const std::function<void()>& step);

}  // namespace shardwise::detail
