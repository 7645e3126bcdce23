#include <csignal>

#include "support/errors.h"
#include "support/eventually.h"
#include "support/job.h"

namespace {

namespace fs = std::filesystem;

/// The segment that a process has open, once it has one; " (deleted)" follows if it has no name.
std::string segment_of(pid_t id) {
  std::string segment = "none";
  eventually(60, [&] {
    for (const auto& entry : fs::directory_iterator("/proc/" + std::to_string(id) + "/fd")) {
      std::error_code closed;
      const std::string target = fs::read_symlink(entry, closed);
      if (target.starts_with("/dev/shm/shardwise-")) segment = target;
    }
    return segment != "none";
  });
  return segment;
}

// A job on Gloo has a segment too, for its host registry.
class SharedMemory : public testing::TestWithParam<std::string> {
 protected:
  static std::string layout(const std::string& sizes = "") {
    return "{backend: " + GetParam() + ", " + sizes + "}";
  }
  /// Gloo is some hundred times slower.
  static std::string rounds(int on_shm) {
    return std::to_string(GetParam() == "shm" ? on_shm : on_shm / 20);
  }
};
INSTANTIATE_TEST_SUITE_P(On, SharedMemory, testing::Values("shm", "gloo"),
                         [](const auto& test) { return test.param; });

TEST_P(SharedMemory, HasNoNameAfterStartUp) {
  BareJob job(2, scenario("idle", layout()));
  for (const int rank : {0, 1}) {
    job[rank].await_output("ready");
    EXPECT_THAT(segment_of(job[rank].id()), testing::EndsWith(" (deleted)"));
  }
}

TEST_P(SharedMemory, TheNextRunRemovesWhatAKilledStartUpLeft) {
  BareJob job(2, scenario("idle", layout()), /*absent=*/1);
  const std::string segment = segment_of(job[0].id());
  ASSERT_TRUE(fs::exists(segment));
  job[0].signal(SIGKILL);
  job[0].finish();
  EXPECT_EQ(run(launched(2, scenario("sums", layout(), {"1"}))).code, 0);
  EXPECT_FALSE(fs::exists(segment));
}

TEST_P(SharedMemory, TwoJobsWithTwoGroupsEachStayExact) {
  const Command command = launched(2, scenario("sums", layout("tensor: 2"), {rounds(10000)}));
  Process first(command);
  Process second(command);
  for (Process* job : {&first, &second}) {
    const auto outcome = job->finish();
    EXPECT_EQ(outcome.code, 0);
    EXPECT_THAT(outcome.output, Mentions("exact on rank 1 of 2 with tensor on " + GetParam()));
  }
}

TEST_P(SharedMemory, EightRanksOnOneCoreMakeProgress) {
  const Command one_core = {"taskset", "-c", std::to_string(sched_getcpu())};
  const auto outcome =
      run(one_core + launched(8, scenario("sums", layout("tensor: 4"), {rounds(1000)})));
  EXPECT_EQ(outcome.code, 0) << outcome.output;
}

}  // namespace
