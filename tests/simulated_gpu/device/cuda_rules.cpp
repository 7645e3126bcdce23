#include "simulated_gpu/device/cuda_rules.h"

#include <ATen/core/Tensor.h>

namespace simulated {
namespace {

bool is_one_of(const c10::OperatorHandle& op, std::initializer_list<std::string_view> names) {
  const std::string_view name = std::string_view(op.schema().name()).substr(sizeof("aten::") - 1);
  return std::ranges::find(names, name) != names.end();
}

bool takes_indices(const c10::OperatorHandle& op) {
  return is_one_of(op, {"index", "_index_put_impl_"});
}

}  // namespace

bool accepts_cpu_tensor(const c10::OperatorHandle& op, const c10::Argument& argument,
                        const at::Tensor& x) {
  if (is_one_of(op, {"copy_"}) || (takes_indices(op) && argument.name() == "indices")) return true;
  if (x.dim() > 0 || (argument.alias_info() != nullptr && argument.alias_info()->isWrite())) {
    return false;
  }
  if (argument.name() == "mask" || is_one_of(op, {"addcdiv", "addcdiv_", "addcmul", "addcmul_"})) {
    return false;
  }
  // These pass the number to their kernel by value.
  return op.hasTag(at::Tag::pointwise) ||
         is_one_of(op, {"fill_", "masked_fill_", "index_fill_", "_index_put_impl_", "where", "eq_",
                        "ne_", "lt_", "le_", "gt_", "ge_", "floor_divide", "floor_divide_"});
}

bool needs_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (is_one_of(op, {"copy_"})) {
    // No memory is pinned here, so only a copy to the device can return early.
    const bool non_blocking = arguments[2].toBool();
    return arguments[0].toTensor().is_cpu() || (arguments[1].toTensor().is_cpu() && !non_blocking);
  }
  if (takes_indices(op)) {
    // A mask goes through `nonzero`, and indices on the CPU are copied over.
    return std::ranges::any_of(arguments[1].toListRef(), [](const c10::IValue& entry) {
      const at::Tensor index = entry.isTensor() ? entry.toTensor() : at::Tensor();
      return index.defined() && (index.is_cpu() || index.element_size() == 1);
    });
  }
  if (is_one_of(op, {"masked_fill_", "index_fill_"})) {  // they read a value that is a tensor
    return arguments.back().isTensor() && arguments.back().toTensor().is_cuda();
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         is_one_of(op, {"_coalesce"});
}

void check_kernel_exists(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (is_one_of(op, {"mm", "addmm", "addmm_", "bmm", "baddbmm", "addmv", "dot"})) {
    const at::ScalarType dtype = arguments[1].toTensor().scalar_type();
    TORCH_CHECK(!at::isIntegralType(dtype, /*includeBool=*/true), "simulated GPU: CUDA has no ",
                op.schema().name(), " for ", dtype);
  }
  if (is_one_of(op, {"embedding_dense_backward"})) {
    const bool scale_grad_by_freq = arguments[4].toBool();
    TORCH_CHECK(!scale_grad_by_freq || arguments[1].toTensor().numel() > 0,
                "simulated GPU: without ids, ", op.schema().name(), " launches zero blocks");
  }
}

}  // namespace simulated
