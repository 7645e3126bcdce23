// A linear layer fused with its cross entropy, computed in chunks of rows. If the losses are summed
// or averaged, the upstream gradient is a scalar. The forward pass can then compute the gradients
// while it has each chunk's logits, and backward only scales them. That costs the three matmuls of
// an ordinary layer. In all other cases, backward recomputes the logits.
//
// A pipeline's micro-batch often has fewer rows than the layer is wide. The logits' gradient is
// then smaller than the weight's, so forward keeps that, and backward leaves the last matmul to the
// queue.

#include "layers/linear/linear_loss.h"

#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "layers/linear/autocast.h"
#include "layers/linear/linear_function.h"
#include "layers/linear/matmul.h"
#include "layers/needs_grad.h"
#include "layers/weight_grad_queue.h"
#include "memory/pooled_tensor.h"
#include "parallel/groups/call_signature.h"

namespace shardwise::detail {
namespace {

using at::Tensor;
using torch::autograd::variable_list;

/// A chunk has about this many logits, but never fewer rows than an efficient matmul needs.
constexpr int64_t kChunkLogits = 1 << 22;
constexpr int64_t kMinChunkRows = 256;

struct ChunkedCrossEntropy : torch::CustomClassHolder {
  ChunkedCrossEntropy(at::ScalarType dtype, const LinearOperands& operands, Tensor target,
                      Partition classes, const Group& group, LossOptions options,
                      std::array<bool, 3> needed)
      : dtype(dtype),
        data_shard(operands.data_shard),
        scales(data_shard && operands.scales.defined() ? data_shard->gather(operands.scales)
                                                       : operands.scales),
        target(std::move(target)),
        classes(std::move(classes)),
        group(group),
        options(std::move(options)),
        needed(needed) {}

  /// The weight as the products take it.
  Tensor whole(const Tensor& weight, bool is_backward) const {
    if (!data_shard) return weight;
    const Tensor rows = is_backward ? data_shard->gather_for_backward(weight)
                                    : data_shard->gather_for_forward(weight);
    return casts_weight ? rows.to(dtype) : rows;
  }

  /// `[rows, classes]`. It is column-major, except for int8, which the kernels cannot transpose.
  Tensor logits_of(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
    if (!scales.defined()) {
      Tensor products = new_like(x, {weight.size(0), x.size(0)}).t();
      forward_matmul_out(products, x, weight, bias);
      return products;
    }
    const Tensor products = new_like(x, {x.size(0), weight.size(0)});
    forward_matmul_out(products, x, weight, {});
    return bias.defined() ? products.mul_(scales).add_(bias) : products.mul_(scales);
  }

  /// Each row's loss. With `upstream`, one number a row, it also fills `gradients`.
  Tensor run(const Tensor& input, const Tensor& weight, const Tensor& bias,
             const Tensor& upstream) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensor x = input.to(dtype);
    const auto wide = x.options().dtype(at::toOpMathType(x.scalar_type()));
    const int64_t rows = x.size(0);
    const int64_t widest = *std::max_element(classes.sizes().begin(), classes.sizes().end());
    const int64_t max_rows = std::max(kMinChunkRows, kChunkLogits / widest);
    const int64_t chunks = std::max<int64_t>(1, (rows + max_rows - 1) / max_rows);
    const Tensor losses = at::empty({rows}, wide);
    if (upstream.defined()) {
      gradients = {needed[0] ? at::empty(x.sizes(), wide) : Tensor(),
                   needed[1] && !queue ? at::empty(weight.sizes(), wide) : Tensor(),
                   needed[2] ? at::zeros(bias.sizes(), wide) : Tensor()};
    }

    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const auto part = [&](const Tensor& all) {
        return all.slice(0, rows * chunk / chunks, rows * (chunk + 1) / chunks);
      };
      const Tensor products = logits_of(part(x), weight, bias);
      const Tensor logits = products.to(wide);
      const RowLosses found =
          row_losses(logits, part(target), classes, group, options, /*overwrite=*/true);
      part(losses).copy_(found.losses);
      if (!upstream.defined()) continue;

      exponentials_to_gradient_(logits, found, part(upstream), classes, group.rank(), options);
      if (logits.dtype() != x.dtype()) products.copy_(logits);
      if (needed[2]) gradients[2].add_(logits.sum(0));
      if (scales.defined()) products.mul_(scales);
      if (needed[0]) input_grad_matmul_out(part(gradients[0]), products, weight);
      if (queue) {
        kept.emplace_back(products, part(x).detach());
      } else if (needed[1]) {
        weight_grad_matmul_out(gradients[1], products, part(x), /*accumulate=*/chunk > 0);
      }
    }
    return losses;
  }

  /// Adds the gradient for the `kept` chunks, times `scale`, to the weight's.
  void queue_weight_grad(const Tensor& weight, const Tensor& scale) const {
    for (const auto& [logits_grad, x] : kept) {
      queue->add({}, [weight, logits_grad = logits_grad, scaled = x * scale] {
        accumulate_weight_grad(weight, logits_grad, scaled, Sums::Rounded);
      });
    }
  }

  /// For higher derivatives: the plain, differentiable way, with all logits at once.
  variable_list differentiate(variable_list inputs, const Tensor& upstream) const {
    // Differentiate with respect to views. Otherwise `grad` would also reach a tied weight through
    // the input, and count that path twice.
    for (Tensor& input : inputs) {
      if (input.defined()) input = input.view_as(input);
    }
    const Tensor rows = whole(inputs[1], /*is_backward=*/true);
    const Tensor weight = scales.defined() ? rows.to(dtype) * scales.unsqueeze(1) : rows;
    const Tensor bias = inputs[2].defined() ? inputs[2].to(weight.scalar_type()) : inputs[2];
    const Tensor logits = local_linear(inputs[0].to(dtype), {weight, bias}).to(upstream.dtype());
    variable_list wanted;
    for (size_t i = 0; i < needed.size(); ++i) {
      if (needed[i]) wanted.push_back(inputs[i]);
    }
    const auto found =
        torch::autograd::grad({row_losses(logits, target, classes, group, options).losses}, wanted,
                              {upstream}, true, true);
    variable_list results(needed.size());
    for (size_t i = 0, next = 0; i < needed.size(); ++i) {
      if (needed[i]) results[i] = found[next++];
    }
    return results;
  }

  at::ScalarType dtype;  // in which the input is multiplied
  std::shared_ptr<DataShard> data_shard;
  bool casts_weight = false;  // once it is whole, for autocast
  Tensor scales;              // of an int8 weight; otherwise undefined
  Tensor target;
  Partition classes;
  Group group;
  LossOptions options;
  std::array<bool, 3> needed;  // the gradients of the input, the weight and the bias
  variable_list gradients;
  std::shared_ptr<WeightGradQueue> queue;       // if it takes the weight's gradient
  std::vector<std::pair<Tensor, Tensor>> kept;  // for it: the logits' gradient, and the input
  std::string caller = CallScope::current();
};

struct LinearLoss : torch::autograd::Function<LinearLoss> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Tensor& weight, const std::optional<Tensor>& given_bias,
                        const c10::intrusive_ptr<ChunkedCrossEntropy>& chunked) {
    const Tensor bias = given_bias.value_or(Tensor());
    context->save_for_backward({x, weight, bias, chunked->target});
    context->saved_data["chunked"] = c10::IValue::make_capsule(chunked);
    // In float16, small gradients underflow without the loss scale, which only backward knows.
    const bool gradients_in_forward = !reduction_is_none(chunked->options) &&
                                      chunked->dtype != at::kHalf &&
                                      chunked->needed != std::array{false, false, false};
    const auto wide = x.options().dtype(at::toOpMathType(x.scalar_type()));
    const Tensor losses =
        chunked->run(x, chunked->whole(weight, /*is_backward=*/false), bias,
                     gradients_in_forward ? at::ones({x.size(0)}, wide) : Tensor());
    return reduction_is_none(chunked->options) ? losses : losses.sum();
  }

  static variable_list backward(torch::autograd::AutogradContext* context,
                                const variable_list& upstream) {
    const auto chunked = c10::static_intrusive_pointer_cast<ChunkedCrossEntropy>(
        context->saved_data["chunked"].toCapsule());
    const CallScope forward(chunked->caller);
    const CallScope backward("backward");
    const variable_list saved = context->get_saved_variables();
    const Tensor each_row = upstream[0].expand(chunked->target.sizes());
    variable_list results = std::exchange(chunked->gradients, {});
    if (chunked->queue && !chunked->queue->is_open()) {  // not the pipeline's pass
      results.clear();
      chunked->queue.reset();
      chunked->kept.clear();
    }
    if (c10::GradMode::is_enabled()) {
      results = chunked->differentiate(saved, each_row);
    } else if (results.empty()) {
      chunked->run(saved[0], chunked->whole(saved[1], /*is_backward=*/true), saved[2], each_row);
      results = std::exchange(chunked->gradients, {});
    } else {
      // A mean over no targets has an infinite upstream gradient, and gradients of zero.
      const Tensor scale =
          upstream[0].masked_fill(chunked->target.eq(chunked->options.ignore_index()).all(), 0);
      for (const Tensor& gradient : results) {
        if (gradient.defined()) gradient.mul_(scale);
      }
      chunked->queue_weight_grad(saved[1], scale);
      chunked->queue.reset();
      chunked->kept.clear();
    }
    if (chunked->data_shard && results[1].defined() && !c10::GradMode::is_enabled()) {
      results[1] = chunked->data_shard->reduce_scatter(results[1])();
    }
    results.emplace_back();
    return results;
  }
};

}  // namespace

Tensor linear_loss(const Tensor& input, at::ScalarType dtype, const LinearOperands& operands,
                   const Tensor& target, const Partition& classes, const Group& group,
                   const LossOptions& options) {
  const Tensor& weight = operands.weight;
  const Tensor& bias = operands.bias;
  Tensor rows = as_rows(input);
  Tensor wanted = target.reshape({-1});
  // A row without a target needs no logits. A GPU would have to stop for the count of the others.
  if (rows.is_cpu() && !reduction_is_none(options)) {
    const Tensor counted = wanted.ne(options.ignore_index()).nonzero().flatten();
    if (counted.numel() < wanted.numel()) {
      rows = rows.index_select(0, counted);
      wanted = wanted.index_select(0, counted);
    }
  }
  const auto chunked = c10::make_intrusive<ChunkedCrossEntropy>(
      dtype, operands, wanted, classes, group, options,
      std::array{needs_grad(input), needs_grad(weight), needs_grad(bias)});
  chunked->casts_weight = autocast_dtype(weight) != weight.scalar_type();
  if (rows.size(0) <= rows.size(1) && !reduction_is_none(options) && !operands.data_shard &&
      dtype == weight.scalar_type() && dtype == at::toOpMathType(dtype) && chunked->needed[1]) {
    chunked->queue = WeightGradQueue::current_for(weight);
  }
  const Tensor loss =
      LinearLoss::apply(rows, operands.data_shard ? weight : autocast(weight),
                        bias.defined() ? std::optional(autocast(bias)) : std::nullopt, chunked);
  if (reduction_is_none(options)) return loss.view(target.sizes());
  return reduction_is_mean(options) ? loss / total_weight(target, loss, options) : loss;
}

}  // namespace shardwise::detail
