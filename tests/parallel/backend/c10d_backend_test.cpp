// The backend from C++. The tests in tests/python compare each of its calls with Gloo's.

#include <shardwise/parallel/c10d_backend.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>

#include "support/shared_folder.h"

namespace {

using namespace std::chrono_literals;

class C10dBackend : public testing::Test {
 protected:
  static Tensor values_of(int member) { return torch::arange(6.0).view({2, 3}) + 10 * member; }
  Tensor total() const {
    Tensor sum = torch::zeros({2, 3});
    for (int member = 0; member < size; ++member) sum += values_of(member);
    return sum;
  }

  const int rank = world().rank();
  const int size = world().size();
  const SharedFolder folder;
  const c10::intrusive_ptr<c10d::Backend> backend = sw::make_c10d_backend(
      c10::make_intrusive<c10d::FileStore>(folder.path() / "store", size), rank, size, 120s);
};

TEST_F(C10dBackend, CallsWriteIntoTheCallersTensors) {
  std::vector column = {values_of(rank).t()};
  const auto summing = backend->allreduce(column);
  Tensor all = torch::zeros({size, 2, 3});
  Tensor own = all[rank].copy_(values_of(rank));
  backend->_allgather_base(all, own)->wait();
  for (int member = 0; member < size; ++member) EXPECT_SAME(all[member], values_of(member));

  const auto future = summing->getFuture();
  future->wait();
  EXPECT_TRUE(future->value().toTensorVector().at(0).is_same(column[0]));
  EXPECT_SAME(column[0], total().t());
}

TEST_F(C10dBackend, AMismatchIsNamedAndTheGroupGoesOn) {
  if (size > 1) {
    std::vector uneven = {torch::ones({rank == 0 ? 2 : 3})};
    EXPECT_THAT(error_of<sw::MismatchError>([&] { backend->allreduce(uneven)->wait(); }),
                Mentions("rank 0: all_reduce(float32 [2], sum)", "all_reduce(float32 [3], sum)"));
  }
  std::vector tensors = {values_of(rank)};
  backend->allreduce(tensors)->wait();
  EXPECT_SAME(tensors[0], total());
}

TEST_F(C10dBackend, ARingOfReceivesBeforeSendsCompletes) {
  std::vector sent = {values_of(rank)}, received = {torch::zeros({3, 2}).t()};
  EXPECT_THAT(error_of<sw::Error>([&] { backend->send(sent, rank, 0); }),
              Mentions("another member"));
  if (size == 1) return;
  const int before = (rank + size - 1) % size;
  const auto receiving = backend->recv(received, before, 7);
  const auto sending = backend->send(sent, (rank + 1) % size, 7);
  receiving->wait();
  sending->wait();
  EXPECT_SAME(received[0], values_of(before));
  backend->barrier()->wait();
}

TEST_F(C10dBackend, AShutdownFinishesWhatWasStarted) {
  std::vector tensors = {values_of(rank)};
  const auto work = backend->allreduce(tensors);
  backend->shutdown();
  EXPECT_TRUE(work->isCompleted());
  EXPECT_SAME(tensors[0], total());
  EXPECT_THAT(error_of<sw::Error>([&] { backend->barrier(); }), Mentions("has been destroyed"));
}

TEST_F(C10dBackend, BadArgumentsAreRefusedAtOnce) {
  EXPECT_THAT(error_of<sw::ConfigError>([] { sw::make_c10d_backend({}, 2, 2, 1s); }),
              Mentions("rank 2 of 2", "no store"));
  EXPECT_THAT(error_of<sw::ConfigError>([] { sw::make_c10d_backend({}, 0, 1, 0s); }),
              Mentions("timeout is 0 ms"));
}

}  // namespace
