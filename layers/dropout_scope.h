#pragma once

#include "shardwise/layers/placement.h"

namespace shardwise::detail {

/// The splits of all of this thread's `DropoutScope`s.
Placement& scoped_splits();

/// `placement`, which has been checked against `shape`, and those of `scoped_splits()` that it does
/// not already have.
Placement with_scoped_splits(const Placement& placement, at::IntArrayRef shape);

}  // namespace shardwise::detail
