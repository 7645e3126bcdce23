// Hosts made of Linux namespaces. These tests need root.

#include <unistd.h>

#include <list>

#include "support/errors.h"
#include "support/process.h"

namespace {

using testing::Each;

/// `command` with a /dev/shm of its own, of `size` bytes, after `prepare` has run there.
Command with_own_shm(const std::string& size, const Command& command,
                     const std::string& prepare = "true") {
  return Command{"unshare",
                 "--mount",
                 "sh",
                 "-c",
                 "mount -t tmpfs -o size=$0 tmpfs /dev/shm && " + prepare + " && exec \"$@\"",
                 size} +
         command;
}

TEST(SmallSharedMemory, SixtyFourMegabytesCarryAHundredOnEightRanks) {
  const auto outcome =
      run(with_own_shm("64m", launched(8, scenario("sums", "{tensor: 8}", {"1", "25000000"}))));
  EXPECT_EQ(outcome.code, 0);
  EXPECT_THAT(outcome.output, Mentions("exact on rank 7 of 8 with tensor on shm"));
}

TEST(SmallSharedMemory, RanksAgreeOnSmallerBuffers) {
  const auto outcome =
      run(with_own_shm("256k", launched(3, scenario("sums", "{tensor: 3}", {"2", "100003"}))));
  EXPECT_EQ(outcome.code, 0);
  EXPECT_THAT(outcome.output, Mentions("exact on rank 2 of 3 with tensor on shm"));
}

TEST(SmallSharedMemory, WithNoRoomAllUseGlooAndSaySo) {
  const Command job = launched(2, scenario("sums", "{tensor: 2}", {"2"}));
  // Not entirely full: LLVM's OpenMP needs a page there for each process, or dies of SIGBUS.
  for (const Command& command :
       {with_own_shm("20k", job), with_own_shm("1m", job, "mount -o remount,ro /dev/shm")}) {
    const auto outcome = run(command);
    EXPECT_EQ(outcome.code, 0);
    EXPECT_THAT(outcome.output, Mentions("exact on rank 0 of 2 with tensor on gloo",
                                         "exact on rank 1 of 2 with tensor on gloo",
                                         "group 'tensor' uses Gloo", "/dev/shm is full"));
  }
  EXPECT_THAT(
      run(with_own_shm("20k", launched(2, scenario("sums", "{backend: shm}", {"2"})))).output,
      Mentions("ConfigError", "/dev/shm is full"));
}

TEST(SmallSharedMemory, AFullOrReadOnlyDiskFailsASaveOnAllRanks) {
  const auto save = [](const std::string& folder) {
    return launched(2, scenario("save_twice", "{tensor: 2}", {folder, "2000"}));
  };
  const auto full = run(with_own_shm("16m", save("/dev/shm/checkpoint")));
  EXPECT_EQ(full.code, 0) << full.output;
  EXPECT_THAT(numbers_after(full.output, "No space left on device, and save "),
              testing::ElementsAre(1, 1));
  EXPECT_THAT(run(with_own_shm("1m", save("/dev/shm"), "mount -o remount,ro /dev/shm")).output,
              Mentions("CheckpointError", "cannot create", "Read-only file system"));
}

/// Two network namespaces joined by a cable, with no way out of them.
class TwoHosts : public testing::Test {
 protected:
  void SetUp() override {
    for (const int host : {0, 1}) ip({"netns", "add", name(host)});
    ip({"-n", name(0), "link", "add", "cable", "type", "veth", "peer", "cable", "netns", name(1)});
    for (const int host : {0, 1}) {
      ip({"-n", name(host), "address", "add", address(host) + "/24", "dev", "cable"});
      for (const char* link : {"lo", "cable"}) ip({"-n", name(host), "link", "set", link, "up"});
    }
  }
  void TearDown() override {
    hosts.clear();
    for (const int host : {0, 1}) ip({"netns", "delete", name(host)});
  }

  /// Two ranks on each host.
  void start(const Command& command, bool separate_memory = true) {
    for (const int host : {0, 1}) {
      const Command job = launched(2, command,
                                   {"--nodes", "2", "--node-rank", std::to_string(host),
                                    "--master-addr", address(0), "--no-bind"});
      hosts.emplace_back(Command{"ip", "netns", "exec", name(host)} +
                         (separate_memory ? with_own_shm("64m", job) : job));
    }
  }

  static double bytes_sent(int host) {
    return std::stod(
        run({"ip", "netns", "exec", name(host), "cat", "/sys/class/net/cable/statistics/tx_bytes"})
            .output);
  }

  std::list<Process> hosts;

 private:
  static std::string name(int host) {
    return "shardwise-" + std::to_string(getpid()) + "-" + std::to_string(host);
  }
  static std::string address(int host) { return "10.77.0." + std::to_string(host + 1); }
  static void ip(const Command& arguments) {
    const auto outcome = run(Command{"ip"} + arguments);
    ASSERT_EQ(outcome.code, 0) << outcome.output;
  }
};

TEST_F(TwoHosts, EachGroupPicksItsTransportAndResultsEqualOneProcess) {
  start(scenario("step", "{tensor: 2}"));
  for (Process& host : hosts) {
    const auto outcome = host.finish();
    EXPECT_EQ(outcome.code, 0);
    EXPECT_THAT(outcome.output, Mentions("tensor on shm and data on gloo"));
    EXPECT_THAT(numbers_after(outcome.output, "difference "),
                testing::AllOf(testing::SizeIs(2), Each(testing::Lt(1e-10))));
  }
}

TEST_F(TwoHosts, AHostSendsEachByteOfAnAllReduceOnce) {
  start(scenario("sums", "{tensor: 4}", {"1", "1000000"}));  // two sums of 4 MB
  for (Process& host : hosts) EXPECT_THAT(host.finish().output, Mentions("exact on rank"));
  // A ring of all four ranks would send 12 MB.
  for (const int host : {0, 1}) EXPECT_NEAR(bytes_sent(host), 8.4e6, 0.4e6);
}

TEST_F(TwoHosts, ATimeoutNamesTheAbsentRankAndNotItsLeader) {
  start(scenario("fault", "{tensor: 4, timeout_seconds: 6}", {"sleep", "3", "later"}));
  EXPECT_THAT(hosts.front().finish(60).output, Mentions("PeerError", "s waiting for rank 3;"));
}

TEST_F(TwoHosts, SharedMemoryDoesNotMeanASharedLoopback) {
  start(scenario("sums", "{tensor: 2, backend: gloo}", {"2"}), /*separate_memory=*/false);
  for (Process& host : hosts) EXPECT_EQ(host.finish().code, 0);
}

TEST_F(TwoHosts, AskingForSharedMemoryIsAnError) {
  start(scenario("step", "{tensor: 2, backend: shm}"));
  for (Process& host : hosts) EXPECT_THAT(host.finish().output, Mentions("not on one host"));
}

TEST_F(TwoHosts, ADeathOnTheOtherHostEndsAGroupsFirstCall) {
  start(scenario("fault", "{tensor: 4, timeout_seconds: never}", {"kill", "3", "first"}));
  for (Process& host : hosts)
    EXPECT_THAT(host.finish(60).output, Mentions("PeerError", "rank 3 died"));
}

TEST_F(TwoHosts, ATimeoutGivesTheOtherHostsLastCalls) {
  start(scenario("crossed_groups", "{tensor: 4, timeout_seconds: 6}"));
  for (Process& host : hosts) {
    const std::string output = host.finish(60).output;
    if (output.find("timed out") == std::string::npos) continue;  // the other host gave up first
    EXPECT_THAT(output, Mentions("rank 3:\n", "call 2 on 'world': barrier (still in it)",
                                 "reduce_from (still in it)", "last long wait"));
    return;
  }
  FAIL() << "no host timed out";
}

TEST_F(TwoHosts, ADeathOnTheOtherHostEndsTheWait) {
  start(scenario("fault", "{tensor: 4, timeout_seconds: never}", {"kill", "3", "later"}));
  for (Process& host : hosts) EXPECT_THAT(host.finish(60).output, Mentions("PeerError", "rank 3"));
}

}  // namespace
