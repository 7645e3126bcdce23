#pragma once

#include "parallel/losses/row_losses.h"

namespace shardwise::detail {

/// The cross entropy of `linear(input, weight, bias)`, whose outputs are this rank's part of
/// `classes`, a piece of the rows at a time. `input` gets only this rank's share of its gradient.
/// The arguments have been checked.
at::Tensor linear_loss(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                       const at::Tensor& target, const Partition& classes, const Group& group,
                       const LossOptions& options);

}  // namespace shardwise::detail
