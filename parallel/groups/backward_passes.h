#pragma once

#include <cstdint>
#include <functional>

// Follows this process's backward passes. A rank whose pass threw has skipped calls that its peers
// still make, so the ranks must know of it before they take each other to be in the same step.
// A pass that runs inside another counts as part of it.
namespace shardwise::detail {

/// Starts following them, for the rest of the process. Later calls do nothing.
void watch_backward_passes(int rank);

/// How many have thrown. One that threw before its first node counts only once another has started.
int64_t failed_backward_passes();

/// Records that the job's ranks were in one step after `failed` passes had thrown here, because a
/// call with the other copies of the model, or with the whole job, has completed.
void settle_backward_passes(int64_t failed);
int64_t settled_backward_passes();
/// The same, with such a pass included at once. It runs a tiny pass to find out.
int64_t count_failed_backward_passes();
/// Whether the latest pass is one of them.
bool latest_backward_pass_failed();

/// Call it during a backward pass. `on_end` runs when the outermost pass ends, or else `on_throw`,
/// which must not throw.
void at_end_of_backward(std::function<void()> on_end, std::function<void()> on_throw);
/// Call it during a backward pass. `check` runs before any `on_end`. If it throws, the pass has
/// failed as if a node had thrown.
void check_at_end_of_backward(std::function<void()> check);

}  // namespace shardwise::detail
