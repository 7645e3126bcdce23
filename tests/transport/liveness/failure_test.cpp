#include <csignal>

#include "support/errors.h"
#include "support/job.h"

namespace {

// Unless a test sets a timeout, there is none: only noticing the failure can end a wait.
class Failures : public testing::TestWithParam<std::string> {
 protected:
  static std::string layout(const std::string& sizes, const std::string& timeout = "never") {
    const std::string device = test_device() == "cpu" ? "cpu" : "cuda";
    return "{backend: " + GetParam() + ", device: " + device +
           ", share_gpus: true, timeout_seconds: " + timeout + ", " + sizes + "}";
  }
  /// The timeout also limits the start, and real CUDA and NCCL take long to start.
  static int short_seconds() { return test_device() == "cuda" ? 30 : 4; }
  static std::string short_timeout() { return std::to_string(short_seconds()); }
  static std::string failure_of(Process& rank) {
    const auto outcome = rank.finish(60 + 2 * short_seconds());
    EXPECT_EQ(outcome.code, 1) << outcome.output;
    return outcome.output;
  }
};

std::vector<std::string> backends() {
  if (test_device() == "simulated") return {"nccl"};
  if (test_device() == "cuda") return {"gloo", "nccl"};
  return {"shm", "gloo"};
}
INSTANTIATE_TEST_SUITE_P(On, Failures, testing::ValuesIn(backends()),
                         [](const auto& test) { return test.param; });

TEST_P(Failures, ARankThatDiesOrLeavesIsNamed) {
  for (const auto& [how, when] : {std::pair{"kill", "later"},
                                  {"kill", "first"},
                                  {"exit", "later"},
                                  {"return", "later"},
                                  {"return", "first"}}) {
    BareJob job(3, scenario("fault", layout("tensor: 3"), {how, "2", when}));
    const std::string cause = how == std::string("return") ? "rank 2 left early" : "rank 2 died";
    for (const int rank : {0, 1}) {
      EXPECT_THAT(failure_of(job[rank]), Mentions("PeerError", cause)) << how << " " << when;
    }
  }
}

TEST_P(Failures, ASenderAndAReceiverNameTheirLostPeer) {
  for (const auto& [how, cause] :
       {std::pair{"kill", "rank 2 died"}, {"return", "rank 2 left early"}}) {
    BareJob job(3, scenario("fault_between_two", layout("tensor: 3"), {how}));
    for (const int rank : {0, 1}) EXPECT_THAT(failure_of(job[rank]), Mentions("PeerError", cause));
  }
}

TEST_P(Failures, ACycleOfWaitsIsNamedWithoutATimeout) {
  for (const std::string call : {"send", "recv", "barrier", "async"}) {
    BareJob job(3, scenario("cycle_of_waits", layout("tensor: 3"), {call}));
    for (const int rank : {0, 1, 2}) {
      EXPECT_THAT(failure_of(job[rank]),
                  Mentions("PeerError", "in a cycle", "rank 2 waits for rank 0 in"))
          << call;
    }
  }
  BareJob job(3, scenario("cycle_of_waits", layout("tensor: 3"), {"late"}));
  for (const int rank : {0, 1, 2}) EXPECT_EQ(job[rank].finish().code, 0);
}

TEST_P(Failures, TheDeathOfRankZeroIsSurvived) {
  BareJob job(3, scenario("fault", layout("tensor: 3"), {"kill", "0", "later"}));
  for (const int rank : {1, 2}) EXPECT_THAT(failure_of(job[rank]), Mentions("rank 0 died"));
}

TEST_P(Failures, TheFirstCauseReachesEveryGroup) {
  BareJob job(4, scenario("fault", layout("tensor: 2"), {"kill", "3", "later"}));
  for (const int rank : {0, 1, 2}) EXPECT_THAT(failure_of(job[rank]), Mentions("rank 3 died"));
}

TEST_P(Failures, UnwindingBlocksNobody) {
  for (const Command& command : {scenario("fault", layout("tensor: 2"), {"throw", "1", "later"}),
                                 scenario("throw_with_queued_call", layout("data: 2"))}) {
    BareJob job(2, command);
    EXPECT_THAT(failure_of(job[0]), Mentions("PeerError", "rank 1 threw an exception"));
    EXPECT_THAT(failure_of(job[1]), Mentions("the disk is on fire"));
  }
}

TEST_P(Failures, ASubgroupsTimeoutNamesGroupAndRank) {
  for (const auto& [how, when] : {std::pair{"sleep", "first"}, {"stop", "later"}}) {
    BareJob job(3, scenario("fault", layout("tensor: 3", short_timeout()), {how, "1", when}));
    for (const int rank : {0, 2}) {
      EXPECT_THAT(failure_of(job[rank]),
                  Mentions("PeerError", "group 'tensor'",
                           "timed out after " + short_timeout() + " s waiting for rank 1;"));
    }
  }
}

TEST_P(Failures, ATimeoutGivesEachRanksLastCalls) {
  for (const std::string victim : {"0", "1"}) {  // rank 0 serves the store
    BareJob job(2,
                scenario("fault", layout("tensor: 2", short_timeout()), {"stop", victim, "later"}));
    const std::string before =
        "    call 1 on 'tensor': all_reduce\n    call 1 on 'world': barrier\n";
    const int other = victim == "0" ? 1 : 0;
    EXPECT_THAT(failure_of(job[other]),
                Mentions("waiting for rank " + victim + ";", "  rank " + victim + ":\n" + before,
                         "  rank " + std::to_string(other) + ":\n" + before +
                             "    call 2 on 'tensor': all_reduce (still in it)"));
  }
}

TEST_P(Failures, RanksThatWaitForEachOtherInTwoGroupsAreBothShown) {
  BareJob job(2, scenario("crossed_groups", layout("tensor: 2", short_timeout())));
  for (const int rank : {0, 1}) {
    EXPECT_THAT(failure_of(job[rank]),
                Mentions("timed out", "call 2 on 'world': barrier (still in it)",
                         "call 2 on 'tensor': all_reduce in RowParallelLinear(2, 2) #1 > "
                         "reduce_from (still in it)"));
  }
}

TEST_P(Failures, APeerErrorCrossesBackwardWithItsType) {
  for (const auto& [how, cause] : {std::pair{"kill", "rank 1 died"}, {"throw", "rank 1 threw"}}) {
    BareJob job(2, scenario("fault_in_backward", layout("data: 2"), {how}));
    EXPECT_THAT(failure_of(job[0]), Mentions("PeerError: ", "in DistributedDataParallel", cause));
    EXPECT_NE(job[1].finish(60).code, 0);
  }
}

TEST_P(Failures, AbortEndsPresentAndFutureWaits) {
  BareJob job(2, scenario("abort_from_a_thread", layout("data: 2")));
  EXPECT_THAT(failure_of(job[0]), Mentions("first: barrier on group 'world'",
                                           "PeerError: barrier on group 'data'", "called abort()"));
  EXPECT_THAT(failure_of(job[1]), Mentions("rank 0 called abort()"));
}

TEST_P(Failures, TwoThreadsInOneGroupGetAnError) {
  const auto outcome = run(launched(2, scenario("two_threads", layout("data: 2"))));
  EXPECT_EQ(outcome.code, 0);
  EXPECT_THAT(outcome.output, Mentions("another thread is in a call", "one thread passed"));
}

using InFlight = Failures;
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(InFlight);
INSTANTIATE_TEST_SUITE_P(On, InFlight,
                         testing::ValuesIn(std::vector<std::string>(test_device() == "cpu" ? 0 : 1,
                                                                    "nccl")),
                         [](const auto& test) { return test.param; });

TEST_P(InFlight, AKernelThatWaitsForAFailedRankIsAborted) {
  for (const auto& [how, cause] : {std::pair{"kill", "rank 1 died"}, {"throw", "rank 1 threw"}}) {
    BareJob job(3, scenario("late_kernel", layout("data: 3"), {how, "300"}));
    for (const int rank : {0, 2}) {
      EXPECT_THAT(failure_of(job[rank]), Mentions("launched", "not valid", "PeerError", cause));
    }
  }
}

TEST_P(InFlight, AKernelThatWaitsForAStoppedRankTimesOut) {
  BareJob job(2, scenario("late_kernel", layout("data: 2", short_timeout()), {"stop", "300"}));
  EXPECT_THAT(failure_of(job[0]), Mentions("launched", "PeerError", "group 'world'", "timed out"));
}

TEST_P(InFlight, APeerThatLeavesNormallyAbortsNothing) {
  BareJob job(2, scenario("root_leaves", layout("data: 2")));
  for (const int rank : {0, 1}) {
    const Outcome outcome = job[rank].finish();
    EXPECT_EQ(outcome.code, 0);
    EXPECT_THAT(outcome.output, testing::AllOf(Mentions("result 7"), Not(Mentions("NCCL"))));
  }
}

TEST_P(InFlight, AJobThatIsSuspendedPastItsTimeoutGoesOn) {
  BareJob job(2, scenario("late_kernel", layout("data: 2", short_timeout()), {"return", "2"}));
  for (const int rank : {0, 1}) job[rank].await_output("launched");
  for (const int rank : {0, 1}) job[rank].signal(SIGSTOP);
  sleep(short_seconds() + 1);
  for (const int rank : {0, 1}) job[rank].signal(SIGCONT);
  for (const int rank : {0, 1}) EXPECT_THAT(job[rank].finish().output, Mentions("result 2"));
}

// A real NCCL may also finish such calls, with right or with wrong values.
using UncheckedMistakes = Failures;
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(UncheckedMistakes);
INSTANTIATE_TEST_SUITE_P(
    On, UncheckedMistakes,
    testing::ValuesIn(std::vector<std::string>(test_device() == "simulated" ? 1 : 0, "nccl")),
    [](const auto& test) { return test.param; });

TEST_P(UncheckedMistakes, HangNcclUntilTheTimeout) {
  const std::string unchecked = layout("check_calls: false", short_timeout());
  BareJob order(2, scenario("unchecked_mistake", unchecked, {"order"}));
  BareJob size(2, scenario("unchecked_mistake", unchecked, {"size"}));
  for (BareJob* job : {&order, &size}) {
    for (const int rank : {0, 1}) {
      EXPECT_THAT(failure_of((*job)[rank]), Mentions("PeerError", "NCCL", "timed out"));
    }
  }
}

}  // namespace
