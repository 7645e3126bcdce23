#pragma once

#include <torch/nn/options/loss.h>

#include "shardwise/parallel/group.h"
#include "shardwise/parallel/partition.h"

// The cross entropy of logits whose last dimension is split as `classes`.
namespace shardwise::detail {

using LossOptions = torch::nn::functional::CrossEntropyFuncOptions;

/// Throws `InvalidArgument`. `rows` is the logits' shape without its last dimension.
void check_target(at::IntArrayRef rows, const at::Tensor& target, int64_t vocabulary,
                  const LossOptions& options);

/// Each row's loss, and the intermediate values that `exponentials_to_gradient_` needs.
struct RowLosses {
  at::Tensor losses;
  at::Tensor ignored;           // whether the row's target is `ignore_index`
  at::Tensor target_weight;     // the weight of the target's class; 0 for an ignored row
  at::Tensor target_column;     // where the target lies among this rank's classes, clamped to them
  at::Tensor is_remote_target;  // whether another rank has the target's class
  at::Tensor local_max;         // the greatest logit on this rank
  at::Tensor global_max;        // and on all ranks
  at::Tensor log_sum;           // log(sum(exp(logits - global_max))), over all ranks
};

/// Each row's loss, with one all-gather. It is differentiable. `logits` are float32 or wider. With
/// `overwrite`, they are replaced by their exponentials, and no other tensor of that size is made.
RowLosses row_losses(const at::Tensor& logits, const at::Tensor& target, const Partition& classes,
                     const Group& group, const LossOptions& options, bool overwrite = false);

/// Overwrites the `exponentials` that `row_losses` left with the gradient of the logits. `upstream`
/// is the gradient of each row's loss.
void exponentials_to_gradient_(const at::Tensor& exponentials, const RowLosses& rows,
                               const at::Tensor& upstream, const Partition& classes, int rank,
                               const LossOptions& options);

/// The loss as the options reduce it, of logits of any floating dtype.
at::Tensor cross_entropy_of(const at::Tensor& logits, const at::Tensor& target,
                            const Partition& classes, const Group& group,
                            const LossOptions& options);

/// What the mean divides the sum of the losses by, in the dtype of `like`.
at::Tensor total_weight(const at::Tensor& target, const at::Tensor& like,
                        const LossOptions& options);

inline bool reduction_is_none(const LossOptions& options) {
  return std::holds_alternative<torch::enumtype::kNone>(options.reduction());
}
inline bool reduction_is_mean(const LossOptions& options) {
  return std::holds_alternative<torch::enumtype::kMean>(options.reduction());
}

}  // namespace shardwise::detail
