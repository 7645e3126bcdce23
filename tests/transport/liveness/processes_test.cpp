#include <csignal>

#include "support/errors.h"
#include "support/job.h"

namespace {

class Processes : public testing::TestWithParam<std::string> {
 protected:
  static std::string layout(const std::string& timeout = "never") {
    return "{backend: " + GetParam() + ", timeout_seconds: " + timeout + "}";
  }
};

INSTANTIATE_TEST_SUITE_P(On, Processes, testing::Values("shm", "gloo"),
                         [](const auto& test) { return test.param; });

TEST_P(Processes, ALivingChildDoesNotHideItsRanksDeath) {
  for (const auto& [how, victim] : {std::pair{"fork", 0}, {"fork", 1}, {"spawn", 1}}) {
    BareJob job(2, scenario("killed_with_a_child", layout(), {how, std::to_string(victim)}));
    const auto child =
        static_cast<pid_t>(numbers_after(job[victim].finish(60).output, "child ").at(0));
    Outcome outcome{};
    EXPECT_NO_THROW(outcome = job[1 - victim].finish(20)) << how;
    ASSERT_TRUE(is_running(child));
    kill(child, SIGKILL);
    EXPECT_THAT(outcome.output, Mentions("PeerError", "rank " + std::to_string(victim) + " died"));
  }
}

TEST_P(Processes, NothingThatAChildDoesSpeaksForItsRank) {
  for (const std::string how : {"return", "throw", "exit", "abort", "call"}) {
    BareJob job(2, scenario("child_ends", layout(), {how}));
    for (const int rank : {0, 1}) {
      const Outcome outcome = job[rank].finish(60);
      SCOPED_TRACE(how + ": " + outcome.output);
      EXPECT_EQ(outcome.code, 0);
      EXPECT_THAT(numbers_after(outcome.output, "sum "), testing::ElementsAre(2, 2));
      const int code = how == "throw" || how == "call" ? 1 : 0;
      EXPECT_THAT(numbers_after(outcome.output, "status is "), testing::ElementsAre(code << 8));
      if (how == "call") {
        EXPECT_THAT(outcome.output, Mentions("forked child of the rank"));
      }
    }
  }
}

TEST_P(Processes, AJobThatIsSuspendedPastItsTimeoutGoesOn) {
  const Scratch folder;
  std::list<BareJob> jobs;
  const auto signal = [](BareJob& job, int number) {
    for (const int rank : {0, 1}) job[rank].signal(number);
  };
  for (const std::string when : {"start", "first", "later"}) {
    BareJob& job = jobs.emplace_back(2, scenario("late_rank", layout("5"), {when, folder.path()}));
    for (const int rank : {0, 1}) job[rank].await_output("at " + when);
    usleep(300'000);  // rank 0 starts to wait
    signal(job, SIGSTOP);
  }
  sleep(9);  // past the timeout, and the time that a store has to answer after it
  for (BareJob& job : jobs) signal(job, SIGCONT);
  usleep(300'000);
  folder.write("go", "");
  for (BareJob& job : jobs) {
    for (const int rank : {0, 1}) {
      const Outcome outcome = job[rank].finish(60);
      EXPECT_EQ(outcome.code, 0) << outcome.output;
      EXPECT_THAT(numbers_after(outcome.output, "sum "), testing::ElementsAre(2, 2));
    }
  }
}

}  // namespace
