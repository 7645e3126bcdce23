#pragma once

#include "layers/linear/linear_operands.h"
#include "parallel/losses/row_losses.h"

namespace shardwise::detail {

/// The cross entropy of `linear(input, weight, bias)`, computed in chunks of rows. The logits are
/// this rank's shard of `classes`, so `input` gets only a partial gradient, which the caller must
/// sum over the group. The caller has checked the arguments.
/// `input` is multiplied in `dtype`. It may be wider than that, so that its gradient is too.
/// The operands have no adapters.
at::Tensor linear_loss(const at::Tensor& input, at::ScalarType dtype,
                       const LinearOperands& operands, const at::Tensor& target,
                       const Partition& classes, const Group& group, const LossOptions& options);

}  // namespace shardwise::detail
