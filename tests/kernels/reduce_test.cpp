#include "kernels/reduce.h"

#include "support/tensors.h"

namespace {

using shardwise::ReduceOp;
using shardwise::detail::Element;
using shardwise::detail::KernelSet;

/// Runs once for each instruction set that this processor has.
class Kernels : public testing::TestWithParam<KernelSet> {
 protected:
  /// Reduces the rows in place of the first, and checks that the bytes after it are untouched.
  static Tensor reduce(const Tensor& rows, Element element, ReduceOp op) {
    const Tensor copy = rows.clone();
    std::vector<const std::byte*> sources;
    for (const Tensor& row : copy.unbind())
      sources.push_back(static_cast<std::byte*>(row.data_ptr()));
    GetParam().find(element, op)(static_cast<std::byte*>(copy.data_ptr()), sources.data(),
                                 static_cast<int>(sources.size()), copy[0].nbytes());
    EXPECT_SAME(copy.slice(0, 1), rows.slice(0, 1));
    return copy[0];
  }

  static Tensor in_rank_order(const Tensor& rows, ReduceOp op) {
    const Tensor wide =
        rows.is_floating_point() && rows.itemsize() == 2 ? rows.to(at::kFloat) : rows;
    Tensor total = wide[0];
    for (int64_t i = 1; i < wide.size(0); ++i) {
      total = op == ReduceOp::Min       ? at::minimum(total, wide[i])
              : op == ReduceOp::Max     ? at::maximum(total, wide[i])
              : op == ReduceOp::Product ? total * wide[i]
                                        : total + wide[i];
    }
    if (op == ReduceOp::Mean) total = total / at::full_like(total, rows.size(0));
    return total.to(rows.dtype());
  }
};
INSTANTIATE_TEST_SUITE_P(With, Kernels, testing::ValuesIn(shardwise::detail::kernel_sets()),
                         [](const auto& test) { return test.param.name; });

TEST_P(Kernels, GiveTheBitsOfASumInRankOrder) {
  torch::manual_seed(0);
  for (const auto& [element, dtype] : {std::pair{Element::UInt8, at::kByte},
                                       {Element::Int8, at::kChar},
                                       {Element::Int16, at::kShort},
                                       {Element::Int32, at::kInt},
                                       {Element::Int64, at::kLong},
                                       {Element::Half, at::kHalf},
                                       {Element::BFloat16, at::kBFloat16},
                                       {Element::Float, at::kFloat},
                                       {Element::Double, at::kDouble}}) {
    for (const int64_t count : {1, 31, 32, 129, 1000}) {
      for (const int64_t ranks : {2, 3, 7}) {
        const Tensor numbers = torch::randn({ranks, count}, at::kDouble);
        const bool real = at::isFloatingType(dtype);
        const Tensor rows = real ? numbers.to(dtype) : (numbers * 100).to(at::kLong).to(dtype);
        for (const auto op :
             {ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product}) {
          if (op == ReduceOp::Mean && !real) continue;
          EXPECT_SAME(reduce(rows, element, op), in_rank_order(rows, op))
              << dtype << " op " << static_cast<int>(op) << ", " << ranks << " x " << count;
        }
      }
    }
  }
}

// Every bit pattern, so subnormals, ties, overflow, infinities and NaN are all among the sums.
TEST_P(Kernels, RoundEverySixteenBitValueAsAtenDoes) {
  torch::manual_seed(0);
  const Tensor patterns = torch::arange(1 << 16).to(at::kShort);
  for (const auto& [element, dtype] :
       {std::pair{Element::Half, at::kHalf}, {Element::BFloat16, at::kBFloat16}}) {
    for (const Tensor& other :
         {patterns, patterns.roll(1), patterns.index({torch::randperm(1 << 16)})}) {
      const Tensor rows = torch::stack({patterns, other}).view(dtype);
      for (const auto op : {ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Max, ReduceOp::Product}) {
        EXPECT_SAME(reduce(rows, element, op), in_rank_order(rows, op)) << dtype;
      }
    }
  }
}

TEST_P(Kernels, MultiplyComplexValues) {
  const Tensor rows = torch::randn({3, 21}, at::kComplexDouble);
  EXPECT_CLOSE(reduce(rows, Element::ComplexDouble, ReduceOp::Product), rows.prod(0));
  EXPECT_CLOSE(reduce(rows.to(at::kComplexFloat), Element::ComplexFloat, ReduceOp::Mean),
               rows.mean(0).to(at::kComplexFloat), 1e-6);
}

}  // namespace
