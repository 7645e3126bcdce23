#include "shardwise/layers/sync_batch_norm.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

#include "layers/channel_sums.h"

#include "layers/gradient_sum.h"
#include "layers/labels.h"
#include "parallel/groups/communicator.h"
#include "shardwise/errors.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise {
namespace {

using detail::per_channel;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// These two are what plain operators would compute, but they save only the input, and pass over it
// fewer times.

/// `[2, C]`: the `channel_moments` of this rank's part.
struct LocalMoments : torch::autograd::Function<LocalMoments> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    const auto [mean, squares] = detail::channel_moments(x);
    at::Tensor moments = at::stack({mean, squares});
    context->save_for_backward({x, moments});
    return moments;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& x = saved[0];
    const int64_t count = std::max<int64_t>(x.numel() / x.size(1), 1);
    const at::Tensor slope = 2 * gradients[0][1];
    const at::Tensor offset = gradients[0][0] / count - slope * saved[1][0];
    if (c10::GradMode::is_enabled()) return {x * per_channel(slope, x) + per_channel(offset, x)};
    at::Tensor gradient = at::empty_like(x);
    return {at::addcmul_out(gradient, per_channel(offset, x), x, per_channel(slope, x))};
  }
};

/// `(x - mean) * scale + shift`, with a value of those three for each channel.
struct NormalizeChannels : torch::autograd::Function<NormalizeChannels> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const at::Tensor& mean,
                            const at::Tensor& scale, const at::Tensor& shift) {
    context->save_for_backward({x, mean, scale});
    // Subtracting first keeps the digits of values that lie far from zero.
    at::Tensor y = x - per_channel(mean, x);
    return at::addcmul_out(y, per_channel(shift, x), y, per_channel(scale, x));
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &x = saved[0], &scale = saved[2];
    const auto [sum, centered_sum] = detail::weighted_channel_sums(gradients[0], x, saved[1]);
    return {context->needs_input_grad(0) ? gradients[0] * per_channel(scale, x) : at::Tensor(),
            -sum * scale, centered_sum, sum};
  }
};

}  // namespace

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& options, const Group& group)
    : NormImplBase(options), group_(group) {
  label() = {detail::concat("SyncBatchNorm(", options.num_features(), ")"), group};
  share_parameters();
}

void SyncBatchNormImpl::reset() {
  NormImplBase::reset();
  share_parameters();
}

void SyncBatchNormImpl::share_parameters() {
  // Over `data` alone there is nothing to sum: `sync_gradients` averages the gradients.
  if (!options.affine() || group_.communicator().copies() == group_.size()) return;
  detail::sum_gradients_over(weight, group_, "SyncBatchNorm", "weight");
  detail::sum_gradients_over(bias, group_, "SyncBatchNorm", "bias");
  detail::average_sum_over_data(weight);
  detail::average_sum_over_data(bias);
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha << "shardwise::SyncBatchNorm(" << options.num_features()
         << ", eps=" << options.eps()
         << ", momentum=" << (options.momentum() ? detail::concat(*options.momentum()) : "None")
         << ", affine=" << options.affine()
         << ", track_running_stats=" << options.track_running_stats() << ", group=" << group_.name()
         << ")";
}

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  if (input.defined() && input.dim() >= 2 && input.size(1) == options.num_features()) return;
  group_.communicator().fail_call(
      "forward",
      detail::concat("the input must have the shape [N, ", options.num_features(), ", ...], not ",
                     input.defined() ? input.sizes() : at::IntArrayRef()));
}

double SyncBatchNormImpl::next_momentum() {
  num_batches_tracked.add_(1);
  return options.momentum() ? *options.momentum() : 1 / num_batches_tracked.item<double>();
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  const detail::LayerScope scope(label(), group_, input);
  _check_input_dim(input);
  const bool from_batch = is_training() || !options.track_running_stats();
  // A single rank uses the stock kernel, unless its batch is too small, which is an error below.
  const bool alone = group_.size() == 1 && input.numel() > input.size(1);
  if (from_batch && !alone) return normalize_across_ranks(input);
  return stock_norm(input);
}

at::Tensor SyncBatchNormImpl::stock_norm(const at::Tensor& input) {
  const bool tracks = options.track_running_stats();
  const bool from_batch = is_training() || !tracks;
  return at::batch_norm(input, weight, bias, running_mean, running_var, from_batch,
                        from_batch && tracks ? next_momentum() : 0, options.eps(),
                        at::globalContext().userEnabledCuDNN());
}

// The ranks all-gather their means and their sums of squared deviations. Raw sums of squares would
// suffer cancellation when the mean is much larger than the standard deviation.
at::Tensor SyncBatchNormImpl::normalize_across_ranks(const at::Tensor& input) {
  const int64_t channels = input.size(1);
  const int64_t count = input.numel() / channels;
  const at::Tensor counts = all_gather(at::full({1, 1}, count, at::kDouble), 0, group_,
                                       Partition::even(group_.size(), group_.size()));
  const auto total = counts.sum().item<double>();
  if (total == 0) return stock_norm(input);  // an empty output, and the statistics stay
  if (total < 2) {
    throw Error(group_.communicator().error_prefix("forward", detail::CallScope::current()) +
                ": batch statistics need more than one value for each channel; use a larger batch");
  }

  const at::Tensor x = input.to(at::toOpMathType(input.scalar_type()));

  const auto moments =  // two of [ranks, channels]
      all_gather_with_grad(LocalMoments::apply(x).unsqueeze(0), 0, group_,
                           Partition::even(group_.size(), group_.size()))
          .unbind(1);
  const at::Tensor shares = (counts / total).to(x.options(), /*non_blocking=*/true);
  const at::Tensor mean = (moments[0] * shares).sum(0);
  const at::Tensor variance = (moments[1] / total + (moments[0] - mean).square() * shares).sum(0);

  if (is_training() && options.track_running_stats()) {
    const torch::NoGradGuard no_grad;
    const double momentum = next_momentum();
    // 16-bit statistics are rounded once.
    running_mean.copy_((mean * momentum).add(running_mean, 1 - momentum));
    running_var.copy_((variance * (momentum * total / (total - 1))).add(running_var, 1 - momentum));
  }
  at::Tensor scale = (variance + options.eps()).rsqrt();
  if (options.affine()) scale = scale * weight;
  const at::Tensor shift = options.affine() ? bias : at::zeros_like(mean);
  return NormalizeChannels::apply(x, mean, scale.to(x.dtype()), shift.to(x.dtype()))
      .to(input.scalar_type());
}

}  // namespace shardwise
