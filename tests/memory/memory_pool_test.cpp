#include "memory/page_pool.h"
#include "support/tensors.h"

namespace {

using sw::detail::PagePool;

TEST(PagePool, RunsNeverOverlapAndAllMergeAgain) {
  PagePool pool(0);
  std::mt19937 random(1);
  std::map<char*, size_t> taken;
  for (int step = 0; step < 3000; ++step) {
    if (taken.size() > random() % 60) {
      const auto run = std::next(taken.begin(), static_cast<int64_t>(random() % taken.size()));
      ASSERT_TRUE(pool.deallocate(run->first));
      taken.erase(run);
      continue;
    }
    const size_t bytes = 1 + random() % (random() % 20 == 0 ? 100 << 20 : 3 << 20);
    const auto [run, is_new] = taken.emplace(static_cast<char*>(pool.allocate(bytes)), bytes);
    ASSERT_TRUE(is_new);
    if (run != taken.begin()) {
      ASSERT_LE(std::prev(run)->first + std::prev(run)->second, run->first);
    }
    if (std::next(run) != taken.end()) {
      ASSERT_LE(run->first + bytes, std::next(run)->first);
    }
  }
  for (const auto& [address, bytes] : taken) {
    address[0] = address[bytes - 1] = 1;
    pool.deallocate(address);
  }
  EXPECT_EQ(pool.mapped_bytes(), 0U);
  EXPECT_FALSE(pool.deallocate(&random));
}

TEST(PagePool, KeepsNoMoreIdleMemoryThanItMay) {
  PagePool pool(100 << 20);
  void* const first = pool.allocate(70 << 20);
  pool.deallocate(pool.allocate(70 << 20));
  pool.deallocate(first);
  EXPECT_EQ(pool.mapped_bytes(), 70U << 20);
  pool.set_max_idle_bytes(0);
  EXPECT_EQ(pool.mapped_bytes(), 0U);
  EXPECT_EQ(pool.allocate(size_t{1} << 62), nullptr);
}

TEST(MemoryPool, TensorsReuseItsMemoryAndOutliveIt) {
  Tensor kept;
  Tensor raw;
  {
    const sw::MemoryPool pool;
    std::ignore = sw::MemoryPool();  // an inner one changes nothing
    std::ignore = torch::full({80 << 20}, 7, torch::kByte);
    kept = torch::empty({80 << 20}, torch::kByte);
    EXPECT_EQ(kept[-1].item<int>(), 7);  // fresh pages would be zero
    raw = torch::ones({512, 512});
    if (at::hasMKLDNN()) raw = raw.to_mkldnn();
  }
  EXPECT_SAME(std::exchange(raw, {}).to_dense(), torch::ones({512, 512}));
  EXPECT_EQ(kept.add_(1)[0].item<int>(), 8);
}

}  // namespace
