#pragma once

#include <functional>
#include <string>
#include <vector>

#include "layers/model/model_tensors.h"

// How `verify` tells a difference from rounding, and finds its likely cause.
namespace shardwise::detail {

/// Compares a model's gradients with its twin's. All ranks call it, and get the same texts.
class GradientDiagnosis {
 public:
  /// What `problem` returns if a gradient differs, but only by as much as rounding noise.
  static constexpr const char* kTooSmall = "too small";

  /// `largest` is the greatest norm of any of the twin's gradients.
  GradientDiagnosis(const ProcessGroupManager& groups, double tolerance, double largest,
                    bool loss_is_right);

  /// What is wrong with the gradient of `parameter`; empty if it is its part of `whole`.
  std::string problem(const ModelTensor& parameter, const at::Tensor& whole) const;

 private:
  /// The sum over the whole tensor, averaged over its replicas.
  double total(const at::Tensor& values, const Replicas& replicas) const;
  std::string explain_scale(double scale) const;

  const ProcessGroupManager& groups_;
  double tolerance_;
  double noise_;  // what rounding may leave in a gradient that should be zero
  bool loss_is_right_;
};

/// Looks for a bias that every rank adds before an all-reduce, so that it counts once for each
/// rank. A bias is the culprit if multiplying it by a group's size gives the twin the same
/// wrong loss. Returns advice, or an empty string. `parameters` are the split model's, and
/// `twin` the twin's.
std::string find_repeated_bias(const std::vector<ModelTensor>& parameters,
                               const std::vector<ModelTensor>& twin,
                               const std::function<bool()>& twin_has_the_loss,
                               const ProcessGroupManager& groups);

/// A number to four digits.
std::string rounded(double value);

}  // namespace shardwise::detail
