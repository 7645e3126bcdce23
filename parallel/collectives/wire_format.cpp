#include "parallel/collectives/wire_format.h"

#include "util/require.h"

namespace shardwise::detail {
namespace {

at::ScalarType wire_dtype(at::ScalarType dtype) {
  switch (dtype) {
    case at::kBool:
      return at::kByte;
    case at::kUInt16:
      return at::kShort;
    case at::kUInt32:
      return at::kInt;
    case at::kUInt64:
      return at::kLong;
    case at::kComplexHalf:
      return at::kComplexFloat;
    case at::kByte:
    case at::kChar:
    case at::kShort:
    case at::kInt:
    case at::kLong:
    case at::kHalf:
    case at::kBFloat16:
    case at::kFloat:
    case at::kDouble:
    case at::kComplexFloat:
    case at::kComplexDouble:
      return dtype;
    default:
      require(c10::isFloat8Type(dtype), "tensors of dtype ", dtype,
              " cannot be reduced; convert to a numeric dtype");
      return at::kFloat;
  }
}

}  // namespace

WireFormat::WireFormat(at::ScalarType dtype, ReduceOp op)
    : dtype_(dtype), wire_(wire_dtype(dtype)), op_(op) {
  require(
      op != ReduceOp::Mean || !c10::isIntegralType(dtype, /*includeBool=*/true),
      "the mean of integers or bools would be rounded; convert to a floating dtype, or use Sum");
  require((op != ReduceOp::Min && op != ReduceOp::Max) || !c10::isComplexType(dtype),
          "complex values have no order, so no Min or Max; reduce their abs()");
  if (dtype == at::kBool && op == ReduceOp::Sum) op_ = ReduceOp::Max;
  if (dtype == at::kBool && op == ReduceOp::Product) op_ = ReduceOp::Min;
}

// Unsigned integers are reduced as signed ones. Sums and products have the same bits either way,
// and flipping the top bit gives Min and Max the right order.
at::Tensor WireFormat::flip_sign_to_order(const at::Tensor& x) const {
  if (dtype_ == at::kBool || (op_ != ReduceOp::Min && op_ != ReduceOp::Max)) return x;
  return x.bitwise_xor(static_cast<int64_t>(~uint64_t{0} << (8 * x.itemsize() - 1)));
}

at::Tensor WireFormat::encode(const at::Tensor& x) const {
  if (is_direct()) return x;
  return c10::isIntegralType(wire_, false) ? flip_sign_to_order(x.view(wire_)) : x.to(wire_);
}

at::Tensor WireFormat::decode(const at::Tensor& reduced) const {
  if (is_direct()) return reduced;
  return c10::isIntegralType(wire_, false) ? flip_sign_to_order(reduced).view(dtype_)
                                           : reduced.to(dtype_);
}

}  // namespace shardwise::detail
