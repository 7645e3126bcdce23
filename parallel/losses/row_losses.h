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

struct RowLosses {
  at::Tensor losses;
  /// What turns the exponentials into probabilities.
  at::Tensor rescale;
};

/// Each row's loss, in one message; differentiable. `logits` are float32 or wider. With
/// `overwrite`, their exponentials take their place, and no other tensor of that size is made.
RowLosses row_losses(const at::Tensor& logits, const at::Tensor& target, const Partition& classes,
                     const Group& group, const LossOptions& options, bool overwrite = false);

/// Turns the `exponentials` that `row_losses` left into the gradient of the rows' losses, each
/// multiplied by its `upstream`.
void into_gradient(const at::Tensor& exponentials, const at::Tensor& rescale,
                   const at::Tensor& upstream, const at::Tensor& target, const Partition& classes,
                   int rank, const LossOptions& options);

/// What the mean divides the sum of the losses by, in the dtype of `like`.
at::Tensor total_weight(const at::Tensor& target, const at::Tensor& like,
                        const LossOptions& options);

inline bool keeps_rows(const LossOptions& options) {
  return std::holds_alternative<torch::enumtype::kNone>(options.reduction());
}
inline bool takes_mean(const LossOptions& options) {
  return std::holds_alternative<torch::enumtype::kMean>(options.reduction());
}

}  // namespace shardwise::detail
