#include <ATen/Functions.h>
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include "layers/experts/expert_count.h"
#include "layers/gradient_dtype.h"
#include "layers/labels.h"
#include "layers/linear/autocast.h"
#include "layers/linear/linear_operands.h"
#include "layers/stage_marks.h"
#include "layers/weight_grad_queue.h"
#include "parallel/collectives/arguments.h"
#include "parallel/groups/communicator.h"
#include "shardwise/layers/experts.h"
#include "util/require.h"

namespace shardwise {
namespace detail {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct ExpertSizes {
  /// Each expert's part of the input, the output or their gradients.
  variable_list by_rows(const Tensor& x) const {
    return counts.empty() ? variable_list() : x.split_with_sizes(counts);
  }
  /// Each expert's part of the weight, or of a tensor with a value for each of its rows.
  variable_list by_weights(const Tensor& x) const {
    if (!x.defined() || counts.empty()) return variable_list(counts.size());
    return x.split_with_sizes(std::vector(counts.size(), out_features));
  }

  std::vector<int64_t> counts;  // of rows, for each of this rank's experts
  int64_t out_features = 0;
};

/// All that one call of the function has besides its differentiable tensors.
struct ExpertCall : torch::CustomClassHolder, ExpertSizes {
  Tensor scales;
  std::shared_ptr<DataShard> data_shard;
  at::ScalarType weight_grad_dtype = at::kFloat;
  std::optional<at::ScalarType> bias_grad_dtype;  // empty without a bias
  std::string caller = CallScope::current();
  std::shared_ptr<WeightGradQueue> queue;  // null unless the weight's gradient may go through one
  Tensor queued_weight;
};

/// Sets or adds to each expert's rows of `sum`.
void expert_weight_grads(const Tensor& sum, const ExpertSizes& call, const Tensor& output_grad,
                         const Tensor& x, bool accumulate) {
  const variable_list sums = call.by_weights(sum);
  const variable_list upstream = call.by_rows(output_grad), inputs = call.by_rows(x);
  for (size_t i = 0; i < sums.size(); ++i) {
    if (call.counts[i] > 0) weight_grad_matmul_out(sums[i], upstream[i], inputs[i], accumulate);
    if (call.counts[i] == 0 && !accumulate) sums[i].zero_();
  }
}

struct ExpertLinearFunction : torch::autograd::Function<ExpertLinearFunction> {
  enum Argument { kInput, kWeight, kBias, kCall, kArguments };
  enum Saved { kSavedInput, kSavedWeight, kWholeWeight, kWholeScales };

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const std::optional<Tensor>& bias,
                        const c10::intrusive_ptr<ExpertCall>& call) {
    const ReadyOperands whole({weight, bias.value_or(Tensor()), call->scales, call->data_shard},
                              x.scalar_type());
    Tensor out = at::empty({x.size(0), call->out_features}, x.options());
    const variable_list outputs = call->by_rows(out), inputs = call->by_rows(x);
    const variable_list weights = call->by_weights(whole.weight);
    const variable_list biases = call->by_weights(whole.bias),
                        scales = call->by_weights(whole.scales);
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (call->counts[i] == 0) continue;
      const bool is_int8 = scales[i].defined();
      forward_matmul_out(outputs[i], inputs[i], weights[i], is_int8 ? Tensor() : biases[i]);
      if (is_int8) outputs[i].mul_(scales[i]);
      if (is_int8 && bias) outputs[i].add_(biases[i]);
    }
    const bool keeps_whole =
        x.requires_grad() && call->data_shard && call->data_shard->keeps_whole();
    context->save_for_backward({weight.requires_grad() ? x : Tensor(), weight,
                                keeps_whole ? whole.weight : Tensor(), whole.scales});
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto call =
        c10::static_intrusive_pointer_cast<ExpertCall>(context->saved_data["call"].toCapsule());
    const CallScope forward(call->caller);
    const CallScope backward("backward");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const Tensor output_grad = gradients[0].contiguous();
    variable_list results(kArguments);
    if (context->needs_input_grad(kInput)) results[kInput] = input_grad(*call, output_grad, saved);
    if (context->needs_input_grad(kWeight))
      results[kWeight] = weight_grad(call, output_grad, saved);
    if (const auto dtype = call->bias_grad_dtype; dtype && context->needs_input_grad(kBias)) {
      variable_list sums = {output_grad.flatten().slice(0, 0, 0).to(*dtype)};
      for (const Tensor& part : call->by_rows(output_grad))
        sums.push_back(part.sum(0, false, dtype));
      results[kBias] = at::cat(sums);
    }
    return results;
  }

  static Tensor input_grad(const ExpertCall& call, const Tensor& output_grad,
                           const variable_list& saved) {
    Tensor weight = saved[kSavedWeight];
    if (call.data_shard)
      weight =
          call.data_shard->kept_or_gathered(saved[kWholeWeight], weight, output_grad.scalar_type());
    variable_list upstream = call.by_rows(output_grad);
    const variable_list weights = call.by_weights(weight),
                        scales = call.by_weights(saved[kWholeScales]);
    for (size_t i = 0; i < upstream.size(); ++i) {
      if (scales[i].defined()) upstream[i] = upstream[i] * scales[i];
    }
    if (c10::GradMode::is_enabled()) {
      variable_list parts = {nothing_from(output_grad, weight)};
      for (size_t i = 0; i < upstream.size(); ++i)
        parts.push_back(input_grad_matmul(upstream[i], weights[i], Sums::Rounded));
      return at::cat(parts);
    }
    Tensor gradient = at::empty({output_grad.size(0), weight.size(1)}, output_grad.options());
    const variable_list parts = call.by_rows(gradient);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (call.counts[i] > 0) input_grad_matmul_out(parts[i], upstream[i], weights[i]);
    }
    return gradient;
  }

  /// Undefined if the call's queue takes it.
  static Tensor weight_grad(const c10::intrusive_ptr<ExpertCall>& call, const Tensor& output_grad,
                            const variable_list& saved) {
    const Tensor& x = saved[kSavedInput];
    if (call->queue && call->queue->is_open()) {
      // The call owns the queue, so the queue must not own the call.
      const ExpertSizes& sizes = *call;
      call->queue->add(
          {output_grad, x}, [sizes, weight = call->queued_weight, output_grad, rows = x.detach()] {
            const bool adds = has_plain_gradient(weight);
            const Tensor sum =
                adds ? weight.grad() : at::empty(weight.sizes(), gradient_options(weight));
            expert_weight_grads(sum, sizes, output_grad, rows, adds);
            if (!adds) accumulate_gradient(weight, sum);
          });
      return {};
    }
    Tensor gradient;
    if (c10::GradMode::is_enabled()) {
      const variable_list upstream = call->by_rows(output_grad), inputs = call->by_rows(x);
      variable_list parts = {nothing_from(output_grad, x)};
      for (size_t i = 0; i < upstream.size(); ++i)
        parts.push_back(weight_grad_matmul(upstream[i], inputs[i]));
      gradient = at::cat(parts);
    } else {
      gradient = at::empty({std::ssize(call->counts) * call->out_features, x.size(1)},
                           x.options().dtype(call->weight_grad_dtype));
      expert_weight_grads(gradient, *call, output_grad, x, /*accumulate=*/false);
    }
    return call->data_shard ? call->data_shard->reduce_scatter(gradient)() : gradient;
  }

  /// No rows of the width of `other`. It gives a rank without experts a result that depends on both
  /// tensors, so that a higher derivative makes the other ranks' calls.
  static Tensor nothing_from(const Tensor& one, const Tensor& other) {
    return other.slice(0, 0, 0).to(one.dtype()) * one.slice(0, 0, 0).sum();
  }
};

LinearSpec expert_spec(int64_t experts, const torch::nn::LinearOptions& one, const Group& group) {
  const std::string label =
      concat("ExpertLinear(", experts, " x ", one.in_features(), ", ", one.out_features(), ")");
  if (experts < 1 || experts > kMaxExperts || one.in_features() < 1 || one.out_features() < 1 ||
      one.out_features() > INT64_MAX / kMaxExperts) {
    throw ConfigError(
        concat(label, ": give 1 to ", kMaxExperts, " experts, and sizes of 1 or more"));
  }
  LinearSpec spec(ColumnParallelLinearOptions(one.in_features(), experts * one.out_features())
                      .bias(one.bias())
                      .pieces(experts),
                  group);
  spec.label = label;
  return spec;
}

}  // namespace
}  // namespace detail

ExpertLinearImpl::ExpertLinearImpl(int64_t expert_count, const torch::nn::LinearOptions& options,
                                   const Group& group)
    : LinearModule(detail::expert_spec(expert_count, options, group)),
      expert_count(expert_count),
      options(options) {}

void ExpertLinearImpl::pretty_print(std::ostream& stream) const {
  stream << std::boolalpha
         << "shardwise::ExpertLinear(experts=" << Partition::even(expert_count, group().size())
         << ", in_features=" << options.in_features() << ", out_features=" << options.out_features()
         << ", bias=" << options.bias() << ", group=" << group().name()
         << (weight_scale.defined() ? ", int8)" : ")");
}

at::Tensor ExpertLinearImpl::forward(const at::Tensor& rows, const Partition& by_expert) {
  const detail::LayerScope scope(label(), group(), rows);
  const bool is_int8 = weight_scale.defined();
  const int64_t experts = local_pieces();
  try {
    detail::require_on_this_stage(weight);
    sharded_weight().require_filled(is_int8 ? weight_scale : weight, bias);
    detail::check_tensor(rows);
    detail::require(rows.sizes().equals({by_expert.total(), options.in_features()}),
                    "the input is ", rows.sizes(), "; give [", by_expert.total(), ", ",
                    options.in_features(), "] for the partition ", by_expert);
    detail::require(std::ssize(by_expert.sizes()) == experts || experts + rows.size(0) == 0,
                    "the partition ", by_expert, " is not for this rank's ", experts,
                    " experts; give route_to_experts this layer's group and number of experts");
    // A rank without rows multiplies nothing, and would not notice this.
    detail::require(is_int8 || detail::autocast_dtype(rows) == detail::autocast_dtype(weight),
                    "the input is ", rows.dtype(), ", but the weight is ", weight.dtype());
  } catch (const detail::InvalidArgument& invalid) {
    group().communicator().fail_call("forward", invalid.what());
  }
  // int8 codes are multiplied in float32 at least, as in the other Linear layers.
  const at::ScalarType dtype = detail::autocast_dtype(rows);
  const at::ScalarType product = is_int8 ? at::toOpMathType(dtype) : dtype;
  const auto call = c10::make_intrusive<detail::ExpertCall>();
  if (experts > 0) call->counts = by_expert.sizes();
  call->out_features = options.out_features();
  call->scales = weight_scale;
  call->data_shard = sharded_weight().data_shard();
  const at::Tensor matrix = call->data_shard ? weight : detail::autocast(weight);
  const auto offsets = bias.defined() ? std::optional(bias.to(product)) : std::nullopt;
  call->weight_grad_dtype = detail::gradient_dtype(matrix);
  if (offsets) call->bias_grad_dtype = detail::gradient_dtype(*offsets);
  if (!call->data_shard) call->queue = detail::WeightGradQueue::current_for(weight);
  if (call->queue) call->queued_weight = weight;
  return detail::ExpertLinearFunction::apply(rows.to(product).contiguous(), matrix, offsets, call)
      .to(dtype);
}

}  // namespace shardwise
