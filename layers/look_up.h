#pragma once

#include <ATen/core/Tensor.h>

namespace shardwise::detail {

struct LookUpOptions {
  int64_t padding_row;  // -1 for none
  bool scale_grad_by_freq;
  bool sparse;
  /// The gradient is divided by it.
  int copies;
};

/// `at::embedding`, except that the result has the dtype of the table's gradient. So under
/// `use_float32_gradients`, the gradients of repeated ids are added in float32.
at::Tensor look_up_rows(const at::Tensor& table, const at::Tensor& ids,
                        const LookUpOptions& options);

}  // namespace shardwise::detail
