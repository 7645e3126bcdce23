#include <unistd.h>

#include <fstream>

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

int64_t resident_in_process() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize();
}

// As in generation: each step's logits are longer than the last, and a small result is kept.
TEST(PagePool, SmallRunsDoNotPinTheMemoryOfEverLargerOnes) {
  for (const size_t most_idle : {SIZE_MAX, size_t{256} << 20}) {
    PagePool pool(most_idle);
    const int64_t before = resident_in_process();
    std::vector<char*> kept;
    constexpr size_t kSmall = 800'000;
    for (size_t step = 0; step < 25; ++step) {
      const size_t bytes = (65 << 20) + step * (2 << 20);
      void* const large = std::memset(pool.allocate(bytes), 1, bytes);
      kept.push_back(static_cast<char*>(std::memset(pool.allocate(kSmall), 7, kSmall)));
      const size_t allowed = 2 * (bytes + kept.size() * kSmall) + (256 << 20);
      ASSERT_LE(pool.resident_bytes(), allowed);
      // AddressSanitizer adds an eighth of all that is mapped.
      ASSERT_LE(resident_in_process() - before,
                static_cast<int64_t>(allowed + pool.mapped_bytes() / 8));
      pool.deallocate(large);
    }
    for (char* small : kept) {
      EXPECT_EQ(std::count(small, small + kSmall, 7), kSmall);
      pool.deallocate(small);
    }
  }
}

TEST(MemoryPool, TheResultsOfCollectivesGiveTheirMemoryBackWithoutOne) {
  const Tensor one = torch::ones({1}, torch::kByte);
  const int64_t before = resident_in_process();
  std::vector<Tensor> kept;
  int64_t shadow = 0;  // AddressSanitizer's, which is an eighth of all that is mapped
  for (int64_t mebibytes = 65; mebibytes < 115; mebibytes += 2) {
    const Tensor large = sw::all_gather(one.expand({mebibytes << 20}), 0, sw::Group());
    kept.push_back(sw::all_gather(large.slice(0, 0, 800'000), 0, sw::Group()));
    if (C10_ASAN_ENABLED) shadow += large.numel() / 8;
  }
  EXPECT_LE(resident_in_process() - before - shadow, (2 * 133 + 256) << 20);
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
