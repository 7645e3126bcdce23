#include "support/ranks.h"

namespace {

using sw::ReduceOp;

using Dtypes = OnEachGroup;
ON_EACH(Dtypes);

const std::vector<at::ScalarType> kDtypes = {
    at::kBool,   at::kByte,         at::kChar,          at::kShort,       at::kInt,
    at::kLong,   at::kUInt16,       at::kUInt32,        at::kUInt64,      at::kHalf,
    at::kFloat,  at::kBFloat16,     at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kComplexFloat,
    at::kDouble, at::kComplexDouble};

/// Small whole numbers, whose sums and products every dtype holds exactly before its last rounding.
Tensor small_numbers(int64_t count, at::ScalarType dtype, int64_t seed) {
  const Tensor whole = (random_tensor({count}, seed) * 1.5).round().clamp(-3, 3).cpu();
  if (at::isComplexType(dtype)) return torch::complex(whole, whole.roll(1));
  if (dtype == at::kBool) return (whole > -1).to(at::kDouble);
  return at::isSignedType(dtype) ? whole : whole.abs();
}

std::optional<Tensor> reference(const Tensor& stacked, at::ScalarType dtype, ReduceOp op) {
  if (op == ReduceOp::Sum) return stacked.sum(0);
  if (op == ReduceOp::Product) return stacked.prod(0);
  if (op == ReduceOp::Mean) {
    return at::isIntegralType(dtype, true) ? std::nullopt : std::optional(stacked.mean(0));
  }
  if (at::isComplexType(dtype)) return std::nullopt;
  return op == ReduceOp::Min ? stacked.amin(0) : stacked.amax(0);
}

TEST_P(Dtypes, EveryDtypeAndReduction) {
  for (const auto dtype : kDtypes) {
    for (const int64_t count : {37, 40'003}) {  // each transport changes method with the size
      const auto all = for_ranks([&](int r) { return small_numbers(count, dtype, r); });
      const Tensor x = all[rank].to(dtype).to(doubles().device());
      for (const auto op :
           {ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Min, ReduceOp::Max, ReduceOp::Product}) {
        SCOPED_TRACE(c10::str(dtype, " op ", static_cast<int>(op), " count ", count));
        const auto exact = reference(torch::stack(all), dtype, op);
        if (!exact) {
          EXPECT_THROW(sw::all_reduce(x, group, op), sw::Error);
          continue;
        }
        // A division may be done as a multiplication, which rounds twice.
        const bool single = dtype == at::kFloat || dtype == at::kComplexFloat;
        const double tolerance = op != ReduceOp::Mean ? 0 : single ? 1e-6 : 1e-14;
        EXPECT_CLOSE(sw::all_reduce(x, group, op), exact->to(dtype), tolerance);
        EXPECT_CLOSE(sw::all_reduce_(x.clone(), group, op), exact->to(dtype), tolerance);
        EXPECT_CLOSE(sw::reduce_scatter(x, 0, group, op), exact->tensor_split(size)[rank].to(dtype),
                     tolerance);
      }
    }
  }
}

TEST_P(Dtypes, EveryDtypeMoves) {
  for (const auto dtype : kDtypes) {
    SCOPED_TRACE(dtype);
    const Tensor whole = small_numbers(35, dtype, 1).view({5, 7}).to(dtype).to(doubles().device());
    const Tensor part = whole.tensor_split(size, 1)[rank];
    EXPECT_SAME(sw::all_gather(part, 1, group), whole);
    EXPECT_SAME(sw::scatter(whole, 1, 0, group), part);
    EXPECT_SAME(sw::all_to_all(part, 0, 1, group), whole.tensor_split(size)[rank]);
    EXPECT_SAME(sw::broadcast_(rank == 0 ? whole : torch::empty_like(whole), 0, group), whole);
  }
}

TEST_P(Dtypes, SixteenBitFloatsAreRoundedOnce) {
  for (const auto& [dtype, large] : {std::pair{at::kBFloat16, 256}, {at::kHalf, 2048}}) {
    for (int holder = 0; holder < size; ++holder) {
      for (const int64_t count : {1, 100'000}) {
        const Tensor x = torch::full({count}, rank == holder ? large : 1, doubles()).to(dtype);
        const Tensor expected = torch::full({count}, large + size - 1, doubles()).to(dtype);
        EXPECT_SAME(sw::all_reduce(x, group), expected);  // three ranks: 258, not 256
        EXPECT_SAME(sw::reduce_scatter(x, 0, group), expected.tensor_split(size)[rank]);
      }
    }
  }
  const Tensor near_limit = values({60000}).to(at::kHalf);
  EXPECT_SAME(sw::all_reduce(near_limit, group, ReduceOp::Mean), near_limit);
}

TEST_P(Dtypes, WideValuesAreNeverNarrowed) {
  const int64_t large = (int64_t{1} << 60) + 1;
  EXPECT_SAME(sw::all_reduce(torch::tensor({large}).to(doubles().device()), group),
              torch::tensor({large * size}));
  EXPECT_SAME(sw::all_reduce(values({1 + 0x1p-40}), group), values({size * (1 + 0x1p-40)}));
  const Tensor top = values({rank == 0 ? 4e9 : 5.0}).cpu().to(at::kUInt32).to(doubles().device());
  EXPECT_SAME(sw::all_reduce(top, group, ReduceOp::Max), values({4e9}).cpu().to(at::kUInt32));
}

TEST_P(Dtypes, NanOnAnyRankReachesAll) {
  for (int holder = 0; holder < size; ++holder) {
    const Tensor x = torch::full({50}, rank == holder ? NAN : 1.0, doubles());
    for (const auto op : {ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max}) {
      EXPECT_TRUE(sw::all_reduce(x, group, op).isnan().all().item<bool>());
    }
  }
}

}  // namespace
