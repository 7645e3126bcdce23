#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// `linear(all_gather_with_grad(shard, dim), weight, bias)`, except that only the shard is kept
/// for backward, which gathers it again.
at::Tensor gathered_linear(const at::Tensor& shard, int64_t dim, const at::Tensor& weight,
                           const at::Tensor& bias, const Group& group);

}  // namespace shardwise::detail
