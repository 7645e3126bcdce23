#include "support/ranks.h"

namespace {

namespace data = torch::data;

auto numbers(int64_t count) {
  return sw::AllowEmpty(data::datasets::TensorDataset(torch::arange(count))
                            .map(data::transforms::Stack<data::TensorExample>()));
}

/// One epoch's whole batches, put together from the group's parts.
template <typename Loader>
std::vector<std::vector<int64_t>> epoch_of(Loader& loader, const sw::Group& group) {
  std::vector<std::vector<int64_t>> batches;
  for (const auto& batch : *loader) {
    const Tensor whole = sw::all_gather(batch.data, 0, group);
    batches.emplace_back(whole.data_ptr<int64_t>(), whole.data_ptr<int64_t>() + whole.numel());
  }
  return batches;
}

TEST(Sampler, EveryLayoutSeesTheSameWholeBatches) {
  for (const auto& options :
       {data::DataLoaderOptions(5), data::DataLoaderOptions(5).drop_last(true),
        data::DataLoaderOptions(1).workers(2)}) {
    auto ours = data::make_data_loader(numbers(16), sw::DataSampler(16, world(), 3), options);
    auto twin = data::make_data_loader(numbers(16), sw::DataSampler(16, sw::Group(), 3), options);
    const auto first = epoch_of(ours, world());
    const auto second = epoch_of(ours, world());
    EXPECT_EQ(first, epoch_of(twin, sw::Group()));
    EXPECT_EQ(second, epoch_of(twin, sw::Group()));
    EXPECT_NE(first, second);
    std::multiset<int64_t> seen;
    for (const auto& batch : first) seen.insert(batch.begin(), batch.end());
    EXPECT_EQ(seen.size(), options.drop_last() ? 15U : 16U);
    EXPECT_EQ(std::adjacent_find(seen.begin(), seen.end()), seen.end());
  }
}

TEST(Sampler, TensorPeersShareSamplesAndDataPeersDoNot) {
  const auto& groups = shared_groups();
  const auto share = sw::DataSampler(8, groups.data()).next(8).value();
  const Tensor mine =
      torch::tensor(std::vector<int64_t>(share.indices.begin(), share.indices.end()));
  EXPECT_SAME(sw::broadcast_(mine.clone(), 0, groups.tensor()), mine);
  EXPECT_SAME(sw::all_gather(mine, 0, groups.data()), torch::arange(8));
  EXPECT_EQ(share.offset, share.indices.front());
}

TEST(Sampler, ASavedPositionResumesOnAnotherLayout) {
  for (const int taken : {2, 4}) {  // the middle of an epoch, and its very end
    sw::DataSampler before(10, sw::Group(), 1);
    auto first = data::make_data_loader(numbers(10), before, 3);
    auto expected = epoch_of(first, sw::Group());
    if (taken == 4) expected = epoch_of(first, sw::Group());
    if (taken == 2) expected.erase(expected.begin(), expected.begin() + 2);

    before.seek({0, 0});
    for (int i = 0; i < taken; ++i) before.next(3);
    std::stringstream file;
    torch::save(before, file);
    sw::DataSampler after(10, world(), 1);
    auto second = data::make_data_loader(numbers(10), after, 3);
    torch::load(after, file);
    EXPECT_EQ(epoch_of(second, world()), expected);
  }
}

TEST(Sampler, APositionInOtherDataIsRefused) {
  std::stringstream file;
  torch::save(sw::DataSampler(10, world(), 1), file);
  sw::DataSampler other(10, world(), 2);
  EXPECT_THAT(error_of<sw::Error>([&] { torch::load(other, file); }), Mentions("seed 1", "seed 2"));
  EXPECT_THROW(other.seek({0, 11}), sw::Error);
}

}  // namespace
