#include "layers/linear/linear_function.h"

#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include "layers/gradient_dtype.h"
#include "layers/linear/autocast.h"
#include "layers/linear/input_collectives.h"
#include "layers/linear/lora_blocks.h"
#include "layers/needs_grad.h"
#include "layers/weight_grad_queue.h"

namespace shardwise::detail {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using OptionalTensor = std::optional<Tensor>;

/// The function's arguments, and its saved tensors.
enum Argument { kInput, kWeight, kBias, kLoraA, kLoraB, kCall, kArguments };
enum Saved { kSavedInput, kSavedWeight, kWholeWeight, kWholeScales, kSavedLoraA, kSavedLoraB };

/// All that one call of the function has besides its differentiable tensors.
struct LinearCall : torch::CustomClassHolder {
  bool communicates() const { return input || data_shard; }
  /// How the gradient of an argument is summed.
  Sums sums_for(Argument argument) const { return sums_into(gradient_dtypes.at(argument)); }
  Sums sums_into(std::optional<at::ScalarType> gradient) const {
    return gradient == at::kFloat && at::isReducedFloatingType(dtype) ? Sums::Float32
                                                                      : Sums::Rounded;
  }
  /// Autograd numbers only the arguments that are there.
  bool needs_gradient(const AutogradContext& context, Argument argument) const {
    const auto is_there = [](const auto& dtype) { return dtype.has_value(); };
    const auto* first = gradient_dtypes.data();
    return is_there(first[argument]) &&
           context.needs_input_grad(std::count_if(first, first + argument, is_there));
  }

  std::optional<InputCollectives> input;  // if the function gathers or reduces the input itself
  Sums sums = Sums::Rounded;              // of the output
  at::ScalarType dtype = at::kFloat;      // of the input
  std::array<std::optional<at::ScalarType>, kCall> gradient_dtypes;
  Tensor scales;
  std::shared_ptr<DataShard> data_shard;
  std::vector<LoraBlock> lora_blocks;
  std::string caller;
  std::shared_ptr<WeightGradQueue> queue;  // null unless the weight's gradient may go through one
  Tensor queued_weight;                    // the parameter itself, and not autocast's copy
};

/// Hands the weight's gradient to the call's queue, if that takes it.
bool queue_weight_grad(const LinearCall& call, const Tensor& output_grad, const Tensor& rows) {
  if (!call.queue || !call.queue->is_open()) return false;
  // Unless it is put off, a shard's reduce-scatter is better run beside the next product.
  if (call.data_shard && !call.queue->postpones()) return false;
  call.queue->add({output_grad, rows}, [=, weight = call.queued_weight, shard = call.data_shard,
                                        sums = call.sums_into(gradient_dtype(call.queued_weight))] {
    if (!shard) return accumulate_weight_grad(weight, output_grad, rows, sums);
    accumulate_gradient(weight,
                        shard->reduce_scatter(weight_grad_matmul(output_grad, rows, sums))());
  });
  return true;
}

/// The output of a column layer that runs its own collectives.
Tensor gather_and_multiply(const Tensor& x, const ReadyOperands& operands,
                           const InputCollectives& input) {
  const auto multiply = [&](const Tensor& rows) { return operands.multiply(rows, Sums::Rounded); };
  const Future gathered = input.gather(x);
  // `variable_data` drops the record that the product is a view, so callers may change it in place.
  if (!input.sequence || !input.overlaps()) return multiply(gathered()).variable_data();

  // This rank's own tokens are multiplied while the others' arrive.
  const Tensor own = multiply(x);
  const int64_t start = input.sequence->offset(input.group.rank());
  const Tensor whole = gathered();
  const Tensor before = whole.slice(input.dim, 0, start);
  const Tensor after = whole.slice(input.dim, start + x.size(input.dim));
  return at::cat({multiply(before), own, multiply(after)}, input.dim);
}

/// The weight as the input's gradient takes it.
Tensor whole_weight(const LinearCall& call, const variable_list& saved) {
  const Tensor& weight = saved[kSavedWeight];
  if (!call.data_shard) return weight;
  return call.data_shard->kept_or_gathered(saved[kWholeWeight], weight, call.dtype);
}

struct LinearFunction : torch::autograd::Function<LinearFunction> {
  /// With `Sums::Float32` there is no bias, and the call has no `input`.
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& bias, const OptionalTensor& lora_a,
                        const OptionalTensor& lora_b, const c10::intrusive_ptr<LinearCall>& call) {
    const LinearOperands given{
        weight,           bias.value_or(Tensor()),   call->scales,
        call->data_shard, lora_a.value_or(Tensor()), lora_b.value_or(Tensor()),
        call->lora_blocks};
    const ReadyOperands operands(given, call->dtype);
    // Each operand is needed only for the other's gradient, so a frozen layer keeps no input.
    const auto keep_if = [](bool is_needed, const Tensor& kept) {
      return is_needed ? kept : Tensor();
    };
    const bool learns =
        weight.requires_grad() || (lora_a && (lora_a->requires_grad() || lora_b->requires_grad()));
    const bool keeps_whole = call->data_shard && call->data_shard->keeps_whole();
    context->save_for_backward({keep_if(learns, x), keep_if(x.requires_grad(), weight),
                                keep_if(x.requires_grad() && keeps_whole, operands.weight),
                                operands.scales, given.lora_a, given.lora_b});
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    // An undefined gradient stays undefined, as in the stock layer. But if backward communicates,
    // it becomes zeros, because the other ranks wait for this one.
    context->set_materialize_grads(call->communicates());
    if (call->input) return gather_and_multiply(x, operands, *call->input);
    // No view is recorded below autograd, so callers may change the output in place.
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return operands.multiply(x, call->sums);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    variable_list results(kArguments);
    if (!gradients[0].defined()) return results;
    const auto held = context->saved_data["call"].toCapsule();
    const auto& call = static_cast<const LinearCall&>(*held);
    const auto& input = call.input;
    std::optional<CallScope> layer_scope;
    std::optional<CallScope> backward_scope;
    if (call.communicates()) {
      layer_scope.emplace(call.caller);
      backward_scope.emplace("backward");
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const auto needs = [&](Argument argument) { return call.needs_gradient(*context, argument); };
    // A float32 output is rounded later, so its gradient loses nothing here.
    const Tensor output_grad = as_rows(gradients[0].to(call.dtype));
    const Tensor weight = needs(kInput) ? whole_weight(call, saved) : Tensor();

    // The input's all-gather overlaps the matmul for the input gradient, and that gradient's
    // reduction overlaps the matmul for the weight gradient. Without those, the weight gradient's
    // reduce-scatter overlaps the matmul for the input gradient.
    const bool needs_rows = needs(kWeight) || needs(kLoraA) || needs(kLoraB);
    const Future gathered = input && needs_rows ? input->gather(saved[kSavedInput]) : nullptr;
    Tensor rows;
    Future weight_grad;
    const auto start_weight_grad = [&] {
      rows = as_rows(gathered ? gathered() : saved[kSavedInput]);
      if (!needs(kWeight) || queue_weight_grad(call, output_grad, rows.detach())) return;
      results[kWeight] = weight_grad_matmul(output_grad, rows, call.sums_for(kWeight));
      if (call.data_shard)
        weight_grad = call.data_shard->reduce_scatter(std::exchange(results[kWeight], {}));
    };
    const bool weight_is_first = call.data_shard && !input;
    if (needs_rows && weight_is_first) start_weight_grad();

    Tensor lora_a;
    Tensor low_rank_grad;
    if (!call.lora_blocks.empty()) {
      lora_a = saved[kSavedLoraA].to(call.dtype);
      const Tensor lora_b = block_diagonal(saved[kSavedLoraB], call.lora_blocks).to(call.dtype);
      low_rank_grad = input_grad_matmul(output_grad, lora_b, Sums::Rounded);
    }
    Future reduced;
    if (needs(kInput)) {
      const Tensor& scales = saved[kWholeScales];
      const Sums sums = input ? partial_sums(output_grad, weight, input->group) : Sums::Rounded;
      Tensor sum =
          input_grad_matmul(scales.defined() ? output_grad * scales : output_grad, weight, sums);
      if (lora_a.defined()) sum = add_matmul(sum, low_rank_grad, lora_a);
      results[kInput] = from_rows(sum, gradients[0]);
      if (input) reduced = input->reduce(results[kInput]);
    }
    if (needs_rows && !weight_is_first) start_weight_grad();
    if (needs(kLoraA)) {
      results[kLoraA] = weight_grad_matmul(low_rank_grad, rows, call.sums_for(kLoraA));
    }
    if (needs(kLoraB)) {
      const Tensor low_rank = forward_matmul(rows, lora_a, {});
      results[kLoraB] = diagonal_blocks(
          weight_grad_matmul(output_grad, low_rank, call.sums_for(kLoraB)), call.lora_blocks);
    }
    if (needs(kBias)) {
      const bool widens = call.sums_for(kBias) == Sums::Float32;
      results[kBias] = output_grad.sum(0, false, widens ? at::kFloat : call.dtype);
    }
    if (reduced) results[kInput] = reduced();
    if (weight_grad) results[kWeight] = weight_grad();
    return results;
  }
};

Tensor run_linear_function(const Tensor& x, const LinearOperands& operands,
                           std::optional<InputCollectives> input, Sums sums = Sums::Rounded) {
  // The casts come first, so under autocast the input's all-gather moves half as many bytes. A
  // weight that is split over `data` is cast once it is whole.
  const std::array<Tensor, kCall> tensors = {
      autocast(x), operands.data_shard ? operands.weight : autocast(operands.weight),
      autocast(operands.bias), operands.lora_a, operands.lora_b};
  const auto call = c10::make_intrusive<LinearCall>();
  call->input = std::move(input);
  call->sums = sums;
  call->dtype = tensors[kInput].scalar_type();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) call->gradient_dtypes[i] = gradient_dtype(tensors[i]);
  }
  call->scales = operands.scales;
  call->data_shard = operands.data_shard;
  call->lora_blocks = operands.lora_blocks.vec();
  call->queue = WeightGradQueue::current_for(operands.weight);
  if (call->queue) call->queued_weight = operands.weight;
  if (call->communicates()) call->caller = CallScope::current();
  const auto optional = [&](Argument argument) {
    return tensors[argument].defined() ? OptionalTensor(tensors[argument]) : std::nullopt;
  };
  return LinearFunction::apply(tensors[kInput], tensors[kWeight], optional(kBias), optional(kLoraA),
                               optional(kLoraB), call);
}

template <typename Test>
bool any_argument(const Tensor& x, const LinearOperands& operands, Test test) {
  return test(x) || test(operands.weight) || test(operands.bias) || test(operands.lora_a) ||
         test(operands.lora_b);
}

Tensor linear_with(Sums sums, const Tensor& x, const LinearOperands& operands) {
  // LibTorch has no forward-mode derivatives for custom functions in C++.
  if (!any_argument(x, operands, needs_grad) || any_argument(x, operands, has_tangent)) {
    return ReadyOperands(operands, autocast_dtype(x)).multiply(x, sums);
  }
  if (x.dim() <= 2 || x.is_contiguous()) return run_linear_function(x, operands, {}, sums);
  // A strided input becomes a matrix once, for forward and backward, since that may take a copy.
  return from_rows(run_linear_function(as_rows(autocast(x)), operands, {}, sums), x);
}

}  // namespace

Sums partial_sums(const Tensor& x, const Tensor& weight, const Group& group) {
  const at::ScalarType dtype = autocast_dtype(x);
  const bool is_16_bit =
      (dtype == at::kBFloat16 || dtype == at::kHalf) && autocast_dtype(weight) == dtype;
  return is_16_bit && group.communicator().reduces_in_float32() ? Sums::Float32 : Sums::Rounded;
}

bool sums_gradient_in_float32(const Tensor& x, const Tensor& weight, const Group& group) {
  return needs_grad(x) && partial_sums(x, weight, group) == Sums::Float32;
}

Tensor local_linear(const Tensor& x, const LinearOperands& operands) {
  return linear_with(Sums::Rounded, x, operands);
}

Tensor row_linear(const Tensor& x, const LinearOperands& operands, const Group& group,
                  std::optional<int64_t> sequence_dim) {
  LinearOperands without_bias = operands;
  without_bias.bias.reset();
  const Tensor partial = linear_with(partial_sums(x, operands.weight, group), x, without_bias);
  const Tensor sum = sequence_dim ? reduce_scatter_with_grad(partial, *sequence_dim, group)
                                  : reduce_from(partial, group);
  if (operands.bias.defined()) {
    const Tensor offsets = autocast(operands.bias).to(sum.scalar_type());
    // On sequence shards each rank sees only its own tokens' share of the bias gradient.
    sum.add_(sequence_dim ? copy_to(offsets, group) : offsets);
  }
  return sum.to(autocast_dtype(x));
}

Tensor column_linear(const Tensor& x, const LinearOperands& operands, const Group& group,
                     std::optional<int64_t> sequence_dim) {
  const bool overlaps = group.communicator().overlaps() && c10::GradMode::is_enabled();
  // `copy_to` would all-reduce parts of the gradient that are already rounded.
  const bool widens = sums_gradient_in_float32(x, operands.weight, group);
  if (!sequence_dim && (!(overlaps || widens) || any_argument(x, operands, has_tangent))) {
    return local_linear(copy_to(x, group), operands);
  }
  return run_linear_function(
      x, operands,
      InputCollectives{
          sequence_dim.value_or(0), group,
          sequence_dim ? OptionalPartition(Partition::of(x, *sequence_dim, group)) : std::nullopt});
}

}  // namespace shardwise::detail
