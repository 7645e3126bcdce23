#pragma once

#include <functional>

#include "shardwise/layers/linear.h"

/// Expert parallelism: the ranks of a group hold different tokens, and different experts. They get
/// the experts as `Partition::even(expert_count, group.size())` says, so some may get none.
namespace shardwise {

/// Runs this rank's experts. `rows` are sorted by expert, and `by_expert` has the number for each.
/// A rank without experts gets no rows, and the partition `[0]`. It returns a row for each row.
using ExpertFunction =
    std::function<at::Tensor(const at::Tensor& rows, const Partition& by_expert)>;

/// Sends each row of `x`, which is `[tokens, width]`, to the experts that `choices` lists for it,
/// and returns the sum of their outputs, each times its entry of `weights`. Those two are
/// `[tokens, k]`. No token is dropped, however many choose one expert.
///
/// All ranks of `group` call it, even without tokens, and `experts` runs on all of them.
///
///     auto [weights, choices] = router(x).softmax(-1).topk(2);
///     auto y = sw::route_to_experts(x, choices, weights, 8, group, [&](auto& rows, auto& counts) {
///       return down(torch::gelu(up(rows, counts)), counts);
///     });
at::Tensor route_to_experts(const at::Tensor& x, const at::Tensor& choices,
                            const at::Tensor& weights, int64_t expert_count, const Group& group,
                            const ExpertFunction& experts);

/// The loss that keeps the experts evenly used, over the tokens of all ranks of `group`, which may
/// span `data`. It is the number of experts, times the sum over them of the share of the tokens
/// that chose each, times its mean probability. So it is k if they are used evenly.
///
/// `probabilities` is the router's `[tokens, experts]`, and `choices` is `[tokens, k]`.
at::Tensor load_balancing_loss(const at::Tensor& probabilities, const at::Tensor& choices,
                               const Group& group);

/// A Linear layer for each expert. The whole weight is `[experts x out, in]`, with the initial
/// values of a `torch::nn::Linear` of that shape, and each rank holds its own experts' rows.
///
///     sw::ExpertLinear up(8, torch::nn::LinearOptions(width, hidden), group);
class ExpertLinearImpl : public LinearModule<ExpertLinearImpl> {
 public:
  /// `options` are those of one expert. It does not communicate.
  ExpertLinearImpl(int64_t expert_count, const torch::nn::LinearOptions& options,
                   const Group& group);

  /// Prints the sizes, the group and each rank's number of experts.
  void pretty_print(std::ostream& stream) const override;
  /// `[rows, in]` to `[rows, out]`, with the arguments that `route_to_experts` gives its function.
  at::Tensor forward(const at::Tensor& rows, const Partition& by_expert);

  /// The number of experts on all ranks together.
  int64_t expert_count;
  /// What the layer was made with.
  torch::nn::LinearOptions options;

 private:
  using LinearBase::cross_entropy;
  using LinearModule::tie_weight;
};
/// The holder of an `ExpertLinearImpl`.
TORCH_MODULE(ExpertLinear);

}  // namespace shardwise
