#pragma once

namespace shardwise {

/// How the ranks' values combine. `Min` and `Max` propagate NaNs. On bools, `Sum` is "or" and
/// `Product` is "and". `Mean` needs a floating-point or complex tensor.
enum class ReduceOp {
  Sum,     ///< The sum, element by element.
  Mean,    ///< The sum, divided by the group's size.
  Min,     ///< The least of the ranks' values.
  Max,     ///< The greatest of the ranks' values.
  Product  ///< The product, element by element.
};

}  // namespace shardwise
