#include "transport/liveness/blocking_worker.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <csignal>

namespace {

TEST(BlockingWorker, AWriteToADeadPeerFailsWithoutEndingTheProcess) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  close(ends[0]);
  const auto write_fails = [&] { EXPECT_EQ(write(ends[1], "x", 1), -1); };
  const auto before = std::signal(SIGPIPE, SIG_DFL);
  shardwise::detail::BlockingWorker().run(
      [&] {
        write_fails();
        std::thread(write_fails).join();
      },
      [] {});
  std::signal(SIGPIPE, before);
  close(ends[1]);

  sigset_t blocked_here;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked_here);
  EXPECT_EQ(sigismember(&blocked_here, SIGPIPE), 0);
}

}  // namespace
