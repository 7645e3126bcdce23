// The transport's own choices, with threads as ranks. The rank suites of parallel/ run every
// collective on it.

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <future>

#include "support/tensors.h"

namespace {

constexpr int kRanks = 3;

// Small tensors are all-gathered. Large ones are summed by Gloo, or else reduce-scattered and
// all-gathered, which depends on the dtype and on `reduce_in_float32`.
TEST(C10dTransport, EveryAllReduceAlgorithmGivesTheSumOnAllRanks) {
  for (const bool in_float32 : {true, false}) {
    const auto store = c10::make_intrusive<c10d::HashStore>();
    const auto rank_main = [&](int rank) {
      const sw::ProcessGroupManager groups(
          {.backend = "gloo", .device = "cpu", .reduce_in_float32 = in_float32}, store, rank,
          kRanks);
      for (const auto dtype : {torch::kFloat, torch::kBFloat16, torch::kShort}) {
        for (const int64_t length : {7, 50'003}) {
          // Integers that even bfloat16 holds and sums exactly.
          const Tensor pattern = torch::arange(length).remainder_(41);
          EXPECT_SAME(sw::all_reduce((pattern + rank).to(dtype), groups.world()),
                      (kRanks * pattern + 0 + 1 + 2).to(dtype))
              << dtype << " " << length << " " << in_float32;
        }
      }
    };
    auto second = std::async(std::launch::async, rank_main, 1);
    auto third = std::async(std::launch::async, rank_main, 2);
    rank_main(0);
    second.get();
    third.get();
  }
}

}  // namespace
