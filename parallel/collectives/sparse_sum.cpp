#include "parallel/collectives/sparse_sum.h"

#include <ATen/Functions.h>
#include <ATen/OpMathType.h>

#include "shardwise/parallel/collectives.h"

namespace shardwise::detail {

at::Tensor sparse_sum(const at::Tensor& x, const Group& group) {
  const at::Tensor local = x.detach().coalesce();
  const Partition entries = Partition::of(local.values(), 0, group);
  const at::Tensor indices = all_gather(local.indices(), 1, group, entries);
  const at::Tensor values =
      all_gather(local.values(), 0, group, entries).to(at::toOpMathType(x.scalar_type()));
  return at::_sparse_coo_tensor_unsafe(indices, values, x.sizes(),
                                       values.options().layout(at::kSparse))
      .coalesce()
      .to(x.scalar_type());
}

}  // namespace shardwise::detail
