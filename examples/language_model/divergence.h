#pragma once

#include "dataset.h"

namespace lm {

/// Throws on all ranks when training has diverged, so that its weights are not saved.
///
/// A test for NaN is not enough. A step with a huge learning rate leaves huge but finite weights,
/// and RMSNorm can turn their overflow into zeros, whose loss looks ordinary. So the loss and the
/// weights have limits, which are far above their values before training.
class DivergenceCheck {
 public:
  /// Takes the limits from `model`, and from its loss on `batch`.
  DivergenceCheck(Model& model, const Batch& batch, const sw::ProcessGroupManager& groups);

  /// Checks what step `step` computed, before its update.
  void check_step(int64_t step, double loss, double gradient_norm) const;
  /// Checks the weights that step `step` left, and their loss on `batch`.
  void check_weights(int64_t step, const Batch& batch) const;

 private:
  double evaluate(const Batch& batch) const;
  double largest_weight() const;

  Model& model_;
  sw::Group world_;
  double loss_limit_;
  double weight_limit_;
};

}  // namespace lm
