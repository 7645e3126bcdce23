#include "layers/look_up.h"

#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/custom_function.h>

#include "layers/gradient_dtype.h"
#include "layers/needs_grad.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

struct LookUp : torch::autograd::Function<LookUp> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& table,
                        const Tensor& ids, const LookUpOptions& options) {
    context->save_for_backward({ids});
    context->set_materialize_grads(false);
    context->saved_data["rows"] = table.size(0);
    context->saved_data["padding_row"] = options.padding_row;
    context->saved_data["scale_grad_by_freq"] = options.scale_grad_by_freq;
    context->saved_data["sparse"] = options.sparse;
    context->saved_data["copies"] = options.copies;
    return at::embedding(table, ids).to(gradient_dtype(table)).variable_data();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    torch::autograd::variable_list results(3);
    if (!gradients[0].defined()) return results;
    auto& saved = context->saved_data;
    results[0] = at::embedding_backward(
        gradients[0] / saved["copies"].toInt(), context->get_saved_variables()[0],
        saved["rows"].toInt(), saved["padding_row"].toInt(), saved["scale_grad_by_freq"].toBool(),
        saved["sparse"].toBool());
    return results;
  }
};

}  // namespace

Tensor look_up_rows(const Tensor& table, const Tensor& ids, const LookUpOptions& options) {
  if (needs_grad(table) && (options.copies > 1 || gradient_dtype(table) != table.scalar_type())) {
    return LookUp::apply(table, ids, options);
  }
  return at::embedding(table, ids, options.padding_row, options.scale_grad_by_freq, options.sparse);
}

}  // namespace shardwise::detail
