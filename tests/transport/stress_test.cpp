#include "support/stress.h"

#include <csignal>
#include <random>
#include <set>

#include "support/errors.h"
#include "support/eventually.h"
#include "support/job.h"
#include "util/text.h"

namespace {

namespace fs = std::filesystem;
using shardwise::detail::concat;
using testing::Each;
using testing::Lt;

std::set<fs::path> segments() {
  std::set<fs::path> found;
  for (const auto& entry : fs::directory_iterator("/dev/shm")) {
    if (entry.path().filename().string().starts_with("shardwise-")) found.insert(entry);
  }
  return found;
}

constexpr std::array kFaults = {
    "kill", "throw",   "mismatch",        "stop",           "return", "exit",
    "fork", "suspend", "backward on one", "backward on all"};
constexpr int kShards = 4;

/// One job in which one rank goes wrong. All follows from the round's number.
class FaultRound {
 public:
  explicit FaultRound(int round) : random_(round) {
    const size_t kind = round % kFaults.size();
    fault_ = kFaults[kind];
    backend_ = (round + round / kFaults.size()) % 2 == 0 ? "shm" : "gloo";
    ranks_ = 2 + pick(3);
    victim_ = pick(ranks_);
    has_launcher_ = pick(3) == 0;
    during_start_up_ = fault_ == "kill" && pick(4) == 0;
    // Without a timeout, only noticing the fault can end a wait.
    const std::string timeout =
        fault_ == "stop" || fault_ == "suspend" || during_start_up_ ? "4" : "never";
    command_ = scenario("faulty_mix",
                        concat("{backend: ", backend_, ", timeout_seconds: ", timeout,
                               ranks_ == 4 ? ", tensor: 2}" : "}"),
                        {concat(round), fault_, concat(victim_),
                         concat(during_start_up_ ? -1
                                : pick(2) == 0   ? pick(3)
                                                 : pick(200)),
                         concat(pick(20'000))});
  }

  /// A round on a pipeline. Every 54 rounds have each fault in each of 2 to 4 stages, on both
  /// backends.
  static FaultRound in_stages(int round) {
    constexpr std::array<std::pair<int, int>, 9> kStagesAndVictim = {
        {{2, 0}, {3, 1}, {4, 3}, {2, 1}, {3, 0}, {3, 2}, {4, 0}, {4, 1}, {4, 2}}};
    FaultRound job(round);
    job.fault_ = std::array{"kill", "throw", "stop"}[round % 3];
    job.backend_ = round % 2 == 0 ? "shm" : "gloo";
    job.during_start_up_ = false;
    const auto [stages, stage] = kStagesAndVictim[(round + round / 6) % 9];
    const int copies = stages == 2 ? 1 + job.pick(2) : 1;
    job.ranks_ = stages * copies;
    job.victim_ = stage + stages * job.pick(copies);
    job.command_ =
        scenario("faulty_stage",
                 concat("{backend: ", job.backend_, ", pipeline: ", stages,
                        ", pipeline_schedule: ", job.pick(2) == 0 ? "1f1b" : "zero_bubble",
                        ", timeout_seconds: ", job.fault_ == "stop" ? "4" : "never", "}"),
                 {job.fault_, concat(job.victim_), concat(job.pick(40)), concat(job.pick(5000)),
                  job.pick(2) == 0 ? "1" : "40000"});
    return job;
  }

  std::string describe() const {
    return concat(has_launcher_ ? "launched" : "bare", " x ", ranks_, ": ",
                  shardwise::detail::join(command_, " "));
  }
  bool during_start_up() const { return during_start_up_; }

  /// Returns the seconds from the fault until the last rank had dropped its groups, if that is due
  /// at once.
  double play() {
    const std::string output = has_launcher_ ? play_launched() : play_bare();
    SCOPED_TRACE(output);
    EXPECT_THAT(output, testing::Not(Mentions("WRONG")));
    for (const double id : numbers_after(output, "process ")) {
      EXPECT_FALSE(is_running(static_cast<pid_t>(id)));
      // LLVM's OpenMP leaves this behind when its process is killed.
      fs::remove(concat("/dev/shm/__KMP_REGISTERED_LIB_", static_cast<pid_t>(id), "_", getuid()));
    }
    if (fault_ == "mismatch") {
      EXPECT_GE(numbers_after(output, "noticed by ").size(), 2U);
    }
    if (goes_on() || fault_ == "stop" || during_start_up_) return 0;
    double latest = 0;
    for (const double end : numbers_after(output, "groups gone at ")) {
      latest = std::max(latest, end - numbers_after(output, "fault at ").at(0));
    }
    EXPECT_LT(latest, 2);
    return latest;
  }

 private:
  int pick(int choices) { return static_cast<int>(random_() % choices); }

  /// Whether the job must survive the fault.
  bool goes_on() const {
    return fault_ == "mismatch" || fault_ == "suspend" || fault_ == "backward on all";
  }

  /// Stops `processes` for longer than the timeout, once the victim has asked for it.
  static void suspend(Process& victim, const std::vector<Process*>& processes, int signal) {
    victim.await_output("suspend now");
    for (const Process* process : processes) process->signal(signal);
    usleep(4'500'000);
    for (const Process* process : processes) process->signal(SIGCONT);
  }

  void expect_cause(const std::string& output) const {
    if (during_start_up_) return;  // it may not have come far enough to have a name
    if (fault_ == "stop") {
      EXPECT_THAT(output, Mentions("timed out after 4 s", "The last calls"));
    } else if (fault_ == "backward on one") {
      EXPECT_THAT(output, Mentions(concat("backward() threw on rank ", victim_)));
    } else {
      const std::string how = fault_ == "throw"    ? " threw"
                              : fault_ == "return" ? " left early"
                                                   : " died";
      EXPECT_THAT(output, testing::AnyOf(Mentions(concat("rank ", victim_, how)),
                                         Mentions(concat("the job failed: rank ", victim_))));
    }
  }

  std::string play_launched() const {
    Process job(launched(ranks_, command_));
    if (fault_ == "suspend") suspend(job, {&job}, SIGTSTP);
    const Outcome outcome = job.finish(60);
    EXPECT_EQ(outcome.code == 0, goes_on()) << outcome.output;
    if (!goes_on()) expect_cause(outcome.output);
    return outcome.output;
  }

  std::string play_bare() const {
    BareJob job(ranks_, command_);
    if (fault_ == "suspend") {
      std::vector<Process*> ranks(ranks_);
      for (int rank = 0; rank < ranks_; ++rank) ranks[rank] = &job[rank];
      suspend(job[victim_], ranks, SIGSTOP);
    }
    std::string all;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank == victim_) continue;
      const Outcome outcome = job[rank].finish(60);
      all += outcome.output;
      EXPECT_EQ(outcome.code, goes_on() ? 0 : 1) << outcome.output;
      if (goes_on()) continue;
      if (fault_ != "backward on one") {
        EXPECT_THAT(outcome.output, Mentions("PeerError"));
      }
      expect_cause(outcome.output);
    }
    if (fault_ == "stop") job[victim_].signal(SIGKILL);
    return all + job[victim_].finish(60).output;
  }

  std::mt19937 random_;
  std::string fault_, backend_;
  int ranks_, victim_;
  bool has_launcher_, during_start_up_;
  Command command_;
};

/// The rounds mostly wait, so they are dealt to shards that run side by side.
using FaultRounds = testing::TestWithParam<int>;
INSTANTIATE_TEST_SUITE_P(Stress, FaultRounds, testing::Range(0, kShards));

TEST_P(FaultRounds, AtRandomRanksAndMomentsLeaveNothingBehind) {
  const auto before = segments();

  double slowest = 0;
  const int rounds = stress_count(20, 1000) / kShards;
  for (int round = GetParam() * rounds; round < (GetParam() + 1) * rounds; ++round) {
    FaultRound job(round);
    SCOPED_TRACE(job.describe());
    ASSERT_NO_THROW(slowest = std::max(slowest, job.play()));  // so that a hang names its round
    // What a killed start-up leaves is the next job's to remove.
    if (job.during_start_up()) {
      ASSERT_EQ(run(launched(2, scenario("sums", "{}", {"1"}))).code, 0);
    }
    // Another test's job has a segment for as long as it starts up.
    for (const fs::path& segment : segments()) {
      ASSERT_TRUE(before.contains(segment) || eventually(30, [&] { return !fs::exists(segment); }));
    }
  }
  std::cout << "The slowest rank had failed and unwound " << slowest << " s after a fault.\n";
}

TEST_P(FaultRounds, InEachStageOfAPipelineEndEveryRank) {
  for (int round = GetParam(); round < stress_count(8, 216); round += kShards) {
    FaultRound job = FaultRound::in_stages(round);
    SCOPED_TRACE(job.describe());
    ASSERT_NO_THROW(job.play());
  }
}

TEST(Stress, ASoakOnOverlappingGroupsIsExactAndFlat) {
  for (const auto& [backend, calls] :
       {std::pair{"shm", stress_count(3000, 100'000)}, {"gloo", stress_count(500, 20'000)}}) {
    const std::string layout =
        concat("{backend: ", backend,
               ", tensor: 2, axes: {h: 2}, groups: {plane: [tensor, h], batch: [data, h]}}");
    // Each thread's cache of freed blocks counts as heap in use, and AddressSanitizer holds freed
    // memory back. Both would look like growth.
    const Variables no_caches = {
        {"GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"},
        {"ASAN_OPTIONS", "quarantine_size_mb=0:allocator_release_to_os_interval_ms=0"}};
    const auto outcome =
        Process(launched(8, scenario("soak", layout, {concat(calls)})), no_caches).finish(1800);
    std::cout << calls << " calls on " << backend << ":\n" << outcome.output;
    EXPECT_EQ(outcome.code, 0);
    EXPECT_THAT(outcome.output, testing::Not(Mentions("WRONG")));
    EXPECT_THAT(numbers_after(outcome.output, "descriptors "),
                testing::AllOf(testing::SizeIs(8), Each(0)));
    EXPECT_THAT(numbers_after(outcome.output, "heap "), Each(Lt(1 << 20)));
    // The heap keeps freed pages, so this also grows with the largest tensors so far.
    EXPECT_THAT(numbers_after(outcome.output, "resident "), Each(Lt(64 << 20)));
  }
}

}  // namespace
