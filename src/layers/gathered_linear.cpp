#include "layers/gathered_linear.h"

#include <ATen/Functions.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "parallel/call.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

struct Gathering : torch::CustomClassHolder {
  Gathering(int64_t dim, const Group& group, Partition partition)
      : dim(dim), group(group), partition(std::move(partition)) {}

  Tensor gather(const Tensor& shard) const {
    return all_gather_with_grad(shard, dim, group, partition);
  }

  int64_t dim;
  Group group;
  Partition partition;
  std::string caller = Caller::current();
};

/// All dimensions but the last as one. `reshape({-1, n})` is ambiguous for an empty tensor.
Tensor as_rows(const Tensor& x) { return x.flatten(0, -2); }

struct GatheredLinear : torch::autograd::Function<GatheredLinear> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& shard,
                        const Tensor& weight, const c10::intrusive_ptr<Gathering>& how,
                        const std::optional<Tensor>& bias) {
    context->save_for_backward({shard, weight});
    context->saved_data["how"] = c10::IValue::make_capsule(how);
    context->saved_data["has_bias"] = bias.has_value();
    // Detached from any view that `linear` made, so that callers may change it in place.
    return at::linear(how->gather(shard), weight, bias).variable_data();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto how =
        c10::static_intrusive_pointer_cast<Gathering>(context->saved_data["how"].toCapsule());
    const Caller forward(how->caller);
    const Caller backward("backward");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto saved = context->get_saved_variables();
    const Tensor& upstream = gradients[0];
    torch::autograd::variable_list results(4);
    if (context->needs_input_grad(0)) {
      results[0] =
          reduce_scatter_with_grad(upstream.matmul(saved[1]), how->dim, how->group, how->partition);
    }
    if (context->needs_input_grad(1)) {
      results[1] = as_rows(upstream).t().mm(as_rows(how->gather(saved[0])));
    }
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) {
      results[3] = as_rows(upstream).sum(0);
    }
    return results;
  }
};

/// A custom function gets no autocast of its own. Casting first also halves what is gathered.
Tensor autocast(const Tensor& x) {
  const auto device = x.device().type();
  if (!at::autocast::is_autocast_enabled(device)) return x;
  return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), x, device);
}

}  // namespace

Tensor gathered_linear(const Tensor& shard, int64_t dim, const Tensor& weight, const Tensor& bias,
                       const Group& group) {
  const auto how = c10::make_intrusive<Gathering>(dim, group, Partition::of(shard, dim, group));
  return GatheredLinear::apply(autocast(shard), autocast(weight), how,
                               bias.defined() ? std::optional(autocast(bias)) : std::nullopt);
}

}  // namespace shardwise::detail
