#pragma once

// For tests that every rank of a real job runs together.

#include "support/tensors.h"

/// A layout with the backend and device under test: SHARDWISE_TEST_BACKEND and
/// SHARDWISE_TEST_DEVICE.
sw::Layout test_layout(const std::string& yaml = "{}");
/// A manager that the tests share. With 4 ranks it is 2 x 2, so that some groups lack rank 0.
const sw::ProcessGroupManager& shared_groups();
inline const sw::Group& world() { return shared_groups().world(); }
/// The groups of `shared_groups()` that are worth running a test on.
std::vector<std::string> group_names();

/// Float64 on the device under test.
torch::TensorOptions doubles();
/// Normal values that depend only on the shape and the seed, so any rank can make any rank's.
Tensor random_tensor(at::IntArrayRef shape, int64_t seed);
Tensor values(const torch::detail::TensorDataContainer& data);

/// Runs once for each of `group_names()`.
class OnEachGroup : public testing::TestWithParam<std::string> {
 protected:
  /// `make(r)` for each rank r of the group.
  template <typename Make>
  std::vector<Tensor> for_ranks(Make make) const {
    std::vector<Tensor> all;
    all.reserve(size);
    for (int other = 0; other < size; ++other) all.push_back(make(other));
    return all;
  }
  /// A random tensor for each rank, unlike those of the group's siblings.
  std::vector<Tensor> inputs(at::IntArrayRef shape, int64_t seed = 0) const {
    return for_ranks(
        [&](int other) { return random_tensor(shape, 100 * seed + group.ranks()[other]); });
  }

  const sw::Group group = shared_groups().group(GetParam());
  const int rank = group.rank();
  const int size = group.size();
};

#define INSTANTIATE_ON(Suite, names)                            \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::ValuesIn(names), \
                           [](const auto& test) { return test.param; })
#define ON_EACH(Suite) INSTANTIATE_ON(Suite, group_names())
/// For tests that need a peer. The suite has no instance in a job of one rank.
#define WITH_PEERS(Suite)                               \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite); \
  INSTANTIATE_ON(Suite, world().size() > 1 ? group_names() : std::vector<std::string>{})
/// For tests that need a GPU, and that `condition` holds. Otherwise the suite has no instance.
#define ON_GPUS(Suite, condition)                                         \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite);                   \
  INSTANTIATE_ON(Suite, shared_groups().device().is_cuda() && (condition) \
                            ? group_names()                               \
                            : std::vector<std::string>{})
