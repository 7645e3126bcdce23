#pragma once

namespace shardwise {

/// How the ranks' values combine. `Min` and `Max` pass a NaN on. On bools, `Sum` is "or" and
/// `Product` is "and". `Mean` needs a floating-point or complex tensor.
enum class ReduceOp { Sum, Mean, Min, Max, Product };

}  // namespace shardwise
