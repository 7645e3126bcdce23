#include "layers/linear/linear_function.h"

#include <torch/csrc/autograd/custom_function.h>

#include "layers/linear/autocast.h"
#include "layers/linear/matmul.h"
#include "parallel/groups/communicator.h"
#include "shardwise/parallel/collectives.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

/// A message that has been started. Calling it gives the result.
using Arriving = std::function<Tensor()>;

/// How the input and its gradient travel.
struct ColumnInput : torch::CustomClassHolder {
  ColumnInput(int64_t dim, const Group& group, OptionalPartition sequence)
      : dim(dim), group(group), sequence(std::move(sequence)) {}

  /// Background calls are not differentiable, so higher derivatives do without.
  bool overlaps() const { return group.communicator().overlaps() && !c10::GradMode::is_enabled(); }

  Arriving whole(const Tensor& x) const {
    if (sequence && overlaps())
      return [pending = all_gather_async(x, dim, group, sequence)] { return pending.wait(); };
    return [all = sequence ? all_gather_with_grad(x, dim, group, sequence) : copy_to(x, group)] {
      return all;
    };
  }

  Arriving summed(const Tensor& partial) const {
    if (overlaps()) {
      return [pending = sequence ? reduce_scatter_async(partial, dim, group, sequence)
                                 : all_reduce_async_(partial, group)] { return pending.wait(); };
    }
    return [sum = sequence ? reduce_scatter_with_grad(partial, dim, group, sequence)
                           : reduce_from(partial, group)] { return sum; };
  }

  int64_t dim;
  Group group;
  OptionalPartition sequence;
  std::string caller = CallScope::current();
};

/// All dimensions but the last as one. `reshape({-1, n})` is ambiguous for an empty tensor.
Tensor as_rows(const Tensor& x) { return at::atleast_2d(x).flatten(0, -2); }

struct ColumnMatmul : torch::autograd::Function<ColumnMatmul> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x,
                        const Tensor& weight, const c10::intrusive_ptr<ColumnInput>& input,
                        const std::optional<Tensor>& bias) {
    context->save_for_backward({x, weight});
    context->saved_data["input"] = c10::IValue::make_capsule(input);
    context->saved_data["has_bias"] = bias.has_value();
    const Arriving whole = input->whole(x);
    // Detached from any view that `linear` made, so that callers may change it in place.
    if (!input->sequence || !input->overlaps())
      return at::linear(whole(), weight, bias).variable_data();

    const Tensor own = at::linear(x, weight, bias);
    const int64_t start = input->sequence->offset(input->group.rank());
    const Tensor all = whole();
    return at::cat({at::linear(all.slice(input->dim, 0, start), weight, bias), own,
                    at::linear(all.slice(input->dim, start + x.size(input->dim)), weight, bias)},
                   input->dim);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const auto input =
        c10::static_intrusive_pointer_cast<ColumnInput>(context->saved_data["input"].toCapsule());
    const CallScope forward(input->caller);
    const CallScope backward("backward");
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto saved = context->get_saved_variables();
    const Tensor& upstream = gradients[0];

    // The input comes in while its gradient is made, which goes out while the weight's is.
    const Arriving whole = context->needs_input_grad(1) ? input->whole(saved[0]) : nullptr;
    const Arriving summed =
        context->needs_input_grad(0) ? input->summed(upstream.matmul(saved[1].conj())) : nullptr;
    torch::autograd::variable_list results(4);
    if (whole) results[1] = as_rows(upstream).t().mm(as_rows(whole()).conj());
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2))
      results[3] = as_rows(upstream).sum(0);
    if (summed) results[0] = summed();
    return results;
  }
};

}  // namespace

Tensor column_matmul(const Tensor& x, std::optional<int64_t> sequence_dim, const Tensor& weight,
                     const Tensor& bias, const Group& group) {
  if (!sequence_dim && !(group.communicator().overlaps() && c10::GradMode::is_enabled())) {
    return local_matmul(copy_to(x, group), weight, bias);
  }
  const auto input = c10::make_intrusive<ColumnInput>(
      sequence_dim.value_or(0), group,
      sequence_dim ? OptionalPartition(Partition::of(x, *sequence_dim, group)) : std::nullopt);
  // Casting first also halves what is gathered.
  return ColumnMatmul::apply(autocast(x), autocast(weight), input,
                             bias.defined() ? std::optional(autocast(bias)) : std::nullopt);
}

}  // namespace shardwise::detail
