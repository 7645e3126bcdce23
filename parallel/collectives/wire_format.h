#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/parallel/reduce_op.h"

namespace shardwise::detail {

/// Maps a reduction on any dtype to a dtype and an operation that every transport supports.
class WireFormat {
 public:
  /// Throws `InvalidArgument` if `op` has no meaning for `dtype`.
  WireFormat(at::ScalarType dtype, ReduceOp op);

  ReduceOp op() const { return op_; }
  /// Whether tensors travel as they are.
  bool is_direct() const { return wire_ == dtype_; }
  at::Tensor encode(const at::Tensor& x) const;
  at::Tensor decode(const at::Tensor& reduced) const;

 private:
  at::Tensor flip_sign_to_order(const at::Tensor& x) const;

  at::ScalarType dtype_;
  at::ScalarType wire_;
  ReduceOp op_;
};

}  // namespace shardwise::detail
