#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// `linear(copy_to(x), weight, bias)`, or with a `sequence_dim` the same of `all_gather_with_grad`.
/// Then only the shard is kept for backward, which gathers it again. Where the group's transport
/// runs beside the computation, the messages travel during the products.
at::Tensor column_matmul(const at::Tensor& x, std::optional<int64_t> sequence_dim,
                         const at::Tensor& weight, const at::Tensor& bias, const Group& group);

}  // namespace shardwise::detail
