#include "layers/look_up.h"

#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include "layers/gradient_dtype.h"
#include "layers/needs_grad.h"
#include "layers/weight_grad_queue.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

struct LookUpCall : torch::CustomClassHolder {
  LookUpCall(const Tensor& table, const LookUpOptions& options)
      : options(options), rows(table.size(0)) {
    // A GPU would add the rows of repeated ids in no fixed order.
    if (table.is_cpu() && !options.sparse && !options.scale_grad_by_freq)
      queue = WeightGradQueue::current_for(table);
    if (queue) queued_table = table;
  }

  /// Adds only the rows that were used, without a gradient of the table's size.
  bool add_in_place(const Tensor& gradient, const Tensor& ids) const {
    if (!queue || !queue->is_open() || !has_plain_gradient(queued_table)) return false;
    const Tensor used = gradient.masked_fill(ids.eq(options.padding_row).unsqueeze(-1), 0);
    queued_table.grad().index_add_(0, ids.flatten(), used.reshape({ids.numel(), used.size(-1)}));
    return true;
  }

  LookUpOptions options;
  int64_t rows;
  std::shared_ptr<WeightGradQueue> queue;
  Tensor queued_table;
};

struct LookUp : torch::autograd::Function<LookUp> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& table,
                        const Tensor& ids, const c10::intrusive_ptr<LookUpCall>& call) {
    context->save_for_backward({ids});
    context->set_materialize_grads(false);
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return at::embedding(table, ids).to(gradient_dtype(table)).variable_data();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    torch::autograd::variable_list results(3);
    if (!gradients[0].defined()) return results;
    const auto call =
        c10::static_intrusive_pointer_cast<LookUpCall>(context->saved_data["call"].toCapsule());
    const LookUpOptions& options = call->options;
    const Tensor gradient = gradients[0] / options.copies;
    const Tensor ids = context->get_saved_variables()[0];
    if (call->add_in_place(gradient, ids)) return results;
    results[0] = at::embedding_backward(gradient, ids, call->rows, options.padding_row,
                                        options.scale_grad_by_freq, options.sparse);
    return results;
  }
};

}  // namespace

Tensor look_up_rows(const Tensor& table, const Tensor& ids, const LookUpOptions& options) {
  if (needs_grad(table)) {
    const auto call = c10::make_intrusive<LookUpCall>(table, options);
    if (call->queue || options.copies > 1 || gradient_dtype(table) != table.scalar_type())
      return LookUp::apply(table, ids, call);
  }
  return at::embedding(table, ids, options.padding_row, options.scale_grad_by_freq, options.sparse);
}

}  // namespace shardwise::detail
