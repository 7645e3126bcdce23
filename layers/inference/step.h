#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "kernels/matmul_problem.h"
#include "launch/chosen_kernels.h"
#include "layers/cpu_operator.h"
#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {

/// The rows of a float32 CPU matrix.
struct FloatRows : StridedRows {
  explicit FloatRows(const at::Tensor& x)
      : StridedRows{reinterpret_cast<float*>(kernel_bytes(x)), x.stride(0)} {}
};

/// One call of `shardwise::inference`. It checks the matrices, and switches off autograd and
/// autocast while it lives.
class InferenceStep {
 public:
  /// All of `matrices` must have the rows, dtype and device of the first.
  InferenceStep(const char* name, std::initializer_list<const at::Tensor*> matrices) : name_(name) {
    const at::Tensor& first = **matrices.begin();
    bool suits = true;
    for (const at::Tensor* x : matrices) {
      require(x->defined() && x->dim() == 2, "give matrices, with one row for each token");
      require(x->scalar_type() == at::kFloat || x->scalar_type() == at::kDouble, "a matrix is ",
              x->scalar_type(), "; give float32 or float64");
      require(x->size(0) == first.size(0) && x->dtype() == first.dtype() &&
                  x->device() == first.device(),
              "the matrices ", first.sizes(), " and ", x->sizes(),
              " must have the same rows, dtype and device");
      suits = suits && x->scalar_type() == at::kFloat && is_plain_cpu_tensor(*x) &&
              (x->stride(1) == 1 || x->size(1) <= 1);
    }
    if (suits) kernels_ = chosen_kernels().kernels();
  }

  template <typename... Parts>
  void require(bool holds, const Parts&... parts) const {
    if (!holds) [[unlikely]]
      throw Error(concat("inference::", name_, ": ", parts...));
  }

  /// Null if the step must go through ATen.
  const VectorKernels* kernels() const { return kernels_; }

 private:
  const char* name_;
  const VectorKernels* kernels_ = nullptr;
  c10::AutoGradMode no_grad_{false};
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

/// Whether a kernel can read `x`, which may be undefined, as a plain array.
inline bool is_absent_or_array(const at::Tensor& x) {
  return !x.defined() || (has_kernel_dtype(x) && is_plain_cpu_tensor(x) && x.is_contiguous());
}

}  // namespace shardwise::detail
