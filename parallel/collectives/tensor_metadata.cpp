#include "parallel/collectives/tensor_metadata.h"

#include "parallel/collectives/arguments.h"

namespace shardwise::detail {

TensorMetadata TensorMetadata::of(const at::Tensor& x) {
  check_tensor(x);
  require(x.dim() <= kMaxDims, "the tensor has over 64 dimensions; reshape it");
  TensorMetadata metadata{x.scalar_type(), format_of(x), x.is_cpu(), x.dim(), {}};
  std::ranges::copy(x.sizes(), metadata.shape.begin());
  return metadata;
}

}  // namespace shardwise::detail
