#include <thread>

#include "support/ranks.h"

namespace {

using Async = OnEachGroup;
ON_EACH(Async);

TEST_P(Async, EachFormEqualsItsSyncForm) {
  const Tensor x = inputs({5, 6})[rank];
  const int root = size - 1;
  const std::vector<sw::Pending<>> pending = {sw::all_reduce_async(x, group, sw::ReduceOp::Max),
                                              sw::all_reduce_async_(x.clone(), group),
                                              sw::all_gather_async(x, 1, group),
                                              sw::reduce_scatter_async(x, 0, group),
                                              sw::all_to_all_async(x, 0, 1, group),
                                              sw::broadcast_async_(x.clone(), root, group),
                                              sw::scatter_async(x, 1, root, group),
                                              sw::reduce_async(x, root, group),
                                              sw::gather_async(x, 0, root, group)};
  const std::vector<Tensor> expected = {sw::all_reduce(x, group, sw::ReduceOp::Max),
                                        sw::all_reduce(x, group),
                                        sw::all_gather(x, 1, group),
                                        sw::reduce_scatter(x, 0, group),
                                        sw::all_to_all(x, 0, 1, group),
                                        sw::broadcast_(x.clone(), root, group),
                                        sw::scatter(x, 1, root, group),
                                        sw::reduce(x, root, group),
                                        sw::gather(x, 0, root, group)};
  for (size_t i = pending.size(); i-- > 0;) {
    const Tensor result = pending[i].wait();
    EXPECT_TRUE(expected[i].defined() ? is_close(result, expected[i], 0)
                                      : testing::AssertionResult(!result.defined()));
    EXPECT_TRUE(pending[i].wait().is_same(result));
  }
}

TEST_P(Async, DroppedHandlesStillRunInOrder) {
  const Tensor x = values({1});
  for (int i = 0; i < 5; ++i) sw::all_reduce_async_(x, group);
  EXPECT_SAME(sw::all_reduce(x, group), values({std::pow(size, 6)}));
}

TEST_P(Async, OneRankMayWaitWhileAnotherDoesNot) {
  const Tensor x = values({1, 2});
  EXPECT_SAME(rank % 2 == 0 ? sw::all_reduce(x, group) : sw::all_reduce_async(x, group).wait(),
              x * size);
}

TEST_P(Async, ErrorsArriveAtWait) {
  const auto pending = sw::all_gather_async(values({1}), 3, group);
  EXPECT_THAT(error_of<sw::Error>([&] { pending.wait(); }), Mentions("all_gather", "dim 3"));
  EXPECT_SAME(sw::all_reduce(values({1}), group), values({size}));
}

// Rank 0 can only reach its second call, which the others wait in, if the first does not block.
// And they can only finish if that first call goes on while rank 0 never waits for it.
TEST(AsyncProgress, NeedsNoWait) {
  const sw::ProcessGroupManager groups(test_layout("{tensor: auto}"));
  const Tensor x = torch::ones({300'000});
  if (world().rank() == 0) {
    const auto pending = sw::all_reduce_async_(x, groups.tensor());
    sw::barrier(groups.world());
    sw::barrier(groups.world());
    while (!pending.ready()) std::this_thread::yield();
  } else {
    sw::barrier(groups.world());
    sw::all_reduce_(x, groups.tensor());
    sw::barrier(groups.world());
  }
  EXPECT_SAME(x, torch::ones({300'000}) * world().size());
}

TEST(AsyncProgress, QueuedCallsFinishWhenTheGroupGoes) {
  const Tensor x = torch::ones({3});
  {
    const sw::ProcessGroupManager groups(test_layout());
    for (int i = 0; i < 3; ++i) sw::all_reduce_async_(x, groups.world());
  }
  EXPECT_SAME(x, torch::ones({3}) * std::pow(world().size(), 3));
}

}  // namespace
