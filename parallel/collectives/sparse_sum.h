#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// The sum of every rank's sparse `x`, coalesced. Only the entries that exist travel.
at::Tensor sparse_sum(const at::Tensor& x, const Group& group);

}  // namespace shardwise::detail
