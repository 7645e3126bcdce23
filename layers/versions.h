#pragma once

#include <ATen/core/Tensor.h>

namespace shardwise::detail {

/// A number that grows whenever one of the tensors is changed in place.
inline int64_t sum_of_versions(at::TensorList tensors) {
  int64_t sum = 0;
  for (const at::Tensor& x : tensors) sum += x.is_inference() ? 0 : x._version();
  return sum;
}

}  // namespace shardwise::detail
