// Calls that are large enough to go in windows.

#include <c10/util/ThreadLocalDebugInfo.h>

#include "support/ranks.h"

namespace {

/// Counts the bytes of the CPU tensors that this thread makes.
struct MemoryMeter : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void*, int64_t bytes, size_t, size_t, c10::Device device) override {
    if (device.is_cpu()) peak = std::max(peak, live += bytes);
  }
  bool memoryProfilingEnabled() const override { return true; }

  int64_t live = 0;
  int64_t peak = 0;
};

/// The most memory that `call` used beside the result that it returns.
template <typename Call>
int64_t scratch_of(Call call) {
  const auto meter = std::make_shared<MemoryMeter>();
  const c10::DebugInfoGuard guard(c10::DebugInfoKind::PROFILER_STATE, meter);
  const auto result = call();
  return meter->peak - meter->live;
}

class Windows : public testing::Test {
 protected:
  /// 19 MB of whole numbers that differ by position and by rank. The last rank's are channels-last.
  Tensor input(int of) const {
    const Tensor x = pattern + of;
    return of == size - 1 ? x.contiguous(at::MemoryFormat::ChannelsLast) : x;
  }
  std::vector<Tensor> inputs() const {
    std::vector<Tensor> all;
    all.reserve(size);
    for (int other = 0; other < size; ++other) all.push_back(pattern + other);
    return all;
  }

  const sw::Group group = shared_groups().tensor();
  const int rank = group.rank();
  const int size = group.size();
  const Tensor pattern = torch::arange(3 * 5 * 397 * 401, doubles()).view({3, 5, 397, 401});
  const Tensor x = input(rank);
};

TEST_F(Windows, ReductionsGiveTheValuesAndFormatOfSmallOnes) {
  const Tensor sum = pattern * size + size * (size - 1) / 2;
  const Tensor reduced = sw::all_reduce(x, group);
  EXPECT_TRUE(reduced.equal(sum));
  EXPECT_EQ(reduced.strides(), x.strides());
  EXPECT_TRUE(sw::all_reduce_(x.clone(), group).equal(sum));
  EXPECT_TRUE(sw::reduce_scatter(x, 2, group).equal(sum.tensor_split(size, 2)[rank]));
  const Tensor on_root = sw::reduce(x, size - 1, group);
  EXPECT_TRUE(rank == size - 1 ? on_root.equal(sum) : !on_root.defined());
  const auto means = sw::reduce_dict({{"a", values(rank)}, {"b", x}, {"c", values(2)}}, group);
  EXPECT_CLOSE(means.at("b"), sum / size, 1e-14);
  EXPECT_CLOSE(means.at("a") * means.at("c"), values(size - 1));
  // This dtype travels as another.
  const Tensor unsigned_values = x.to(torch::kUInt64);
  EXPECT_TRUE(sw::all_reduce(unsigned_values, group).to(torch::kDouble).equal(sum));
  EXPECT_TRUE(unsigned_values.to(torch::kDouble).equal(input(rank)));
  EXPECT_TRUE(
      sw::all_reduce_(unsigned_values, group, sw::ReduceOp::Min).to(torch::kDouble).equal(pattern));
}

TEST_F(Windows, MovesGiveTheValuesOfSmallOnes) {
  const Tensor shard = x.tensor_split(size, 1)[rank];
  std::vector<Tensor> shards = inputs();
  for (int other = 0; other < size; ++other)
    shards[other] = shards[other].tensor_split(size, 1)[other];
  const Tensor joined = torch::cat(shards, 1);
  EXPECT_TRUE(sw::all_gather(shard, 1, group).equal(joined));
  EXPECT_TRUE(torch::cat(sw::all_gather_list(shard, group), 1).equal(joined));
  const Tensor on_root = sw::gather(shard, 1, 0, group);
  EXPECT_TRUE(rank == 0 ? on_root.equal(joined) : !on_root.defined());
  EXPECT_TRUE(
      sw::scatter(x, 3, size - 1, group).equal(input(size - 1).tensor_split(size, 3)[rank]));
  EXPECT_TRUE(sw::broadcast_(x.clone(), 0, group).equal(pattern));
  for (const int64_t join_dim : {0, 2}) {
    std::vector<Tensor> received = inputs();
    for (Tensor& part : received) part = part.tensor_split(size, 2)[rank];
    EXPECT_TRUE(sw::all_to_all(x, 2, join_dim, group).equal(torch::cat(received, join_dim)));
  }
}

TEST(ScratchMemory, IsAFewWindowsWhateverTheSizeAndStrides) {
  const sw::Group& group = shared_groups().tensor();
  constexpr int64_t kMost = 48 << 20;
  const Tensor x = torch::ones({2, 16 << 20}, torch::kBFloat16);  // 64 MiB
  const Tensor strided = x.view({4096, -1}).t();
  ASSERT_GT(scratch_of([&] { return strided.contiguous()[0].clone(); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::all_reduce_(x, group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::all_reduce_(x.view(torch::kBool), group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::broadcast_(strided, 0, group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::reduce_scatter(x, 1, group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::all_reduce(strided, group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::reduce(x, 0, group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::scatter(x, 1, 0, group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::reduce_dict({{"x", x}}, group); }), kMost);
  const Tensor shard = x.slice(1, 0, x.size(1) / group.size() - group.rank());
  EXPECT_LE(scratch_of([&] { return sw::all_gather(shard, 1, group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::gather(shard, 1, 0, group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::all_gather_list(shard, group); }), kMost);
  EXPECT_LE(scratch_of([&] { return sw::all_to_all(x, 1, 0, group); }), kMost);
}

}  // namespace
