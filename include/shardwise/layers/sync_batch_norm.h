#pragma once

#include <torch/nn/modules/batchnorm.h>

#include "shardwise/layers/label.h"
#include "shardwise/parallel/group.h"

namespace shardwise {

/// Batch normalisation over every rank's part of a batch, for input of the shape `[N, C, ...]`.
/// Parts may be uneven or empty. The group may span `data`, model axes (tiles) or both; the layer
/// sums its own gradients over the model axes, so it needs no `SharedWeights`.
///
///     sw::SyncBatchNorm norm(torch::nn::BatchNormOptions(channels), groups.data());
class SyncBatchNormImpl
    : public torch::nn::NormImplBase<1, SyncBatchNormImpl, torch::nn::BatchNormOptions>,
      public detail::Labelled {
 public:
  /// Takes the stock options. It does not communicate.
  SyncBatchNormImpl(const torch::nn::BatchNormOptions& options, const Group& group);

  /// Registers new parameters, whose gradients are summed over the model axes, and new statistics.
  void reset() override;
  /// Prints the options and the group.
  void pretty_print(std::ostream& stream) const override;
  /// Every rank of the group must call it, unless it uses the running statistics.
  at::Tensor forward(const at::Tensor& input);

  /// The group over which the statistics are taken.
  const Group& group() const { return group_; }

 protected:
  void _check_input_dim(const at::Tensor& input) override;

 private:
  void share_parameters();
  /// Increments `num_batches_tracked`, and returns this batch's weight in the running statistics.
  double next_momentum();
  at::Tensor stock_norm(const at::Tensor& input);
  at::Tensor normalize_across_ranks(const at::Tensor& input);

  Group group_;
};
/// The holder of a `SyncBatchNormImpl`.
TORCH_MODULE(SyncBatchNorm);

}  // namespace shardwise
