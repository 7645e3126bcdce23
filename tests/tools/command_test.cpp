#include <csignal>
#include <list>

#include "cores.h"
#include "support/errors.h"
#include "support/eventually.h"
#include "support/process.h"

namespace {

Command script(const std::string& text) { return {"sh", "-c", text}; }

void expect_all_gone(const std::string& output, size_t count) {
  const auto ids = numbers_after(output, "process ");
  EXPECT_EQ(ids.size(), count) << output;
  for (const double id : ids) {
    EXPECT_TRUE(eventually(5, [&] { return !is_running(static_cast<pid_t>(id)); }));
  }
}

TEST(RunCommand, GivesTorchrunsVariablesAndLabelsOutput) {
  const auto outcome =
      run(launched(
              2, script("echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR "
                        "$TORCHELASTIC_USE_AGENT_STORE.$TORCHELASTIC_ERROR_FILE.; printf end >&2")),
          {{"RANK", "9"}, {"TORCHELASTIC_ERROR_FILE", "stale"}});
  EXPECT_EQ(outcome.code, 0);
  EXPECT_THAT(outcome.output, Mentions("[rank 0] 0 0 2 127.0.0.1 True..\n",
                                       "[rank 1] 1 1 2 127.0.0.1 True..\n", "[rank 1] end\n"));
}

TEST(RunCommand, NumbersRanksAcrossHosts) {
  const Command hosts = {"--nodes", "3", "--node-rank", "2", "--master-addr", "127.0.0.1"};
  EXPECT_THAT(
      run(launched(2, script("echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_PORT"), hosts)).output,
      Mentions("[rank 5] 5 1 6 29500"));
  EXPECT_THAT(run(launched(2, {"true"}, {"--nodes", "2"})).output, Mentions("--master-addr"));
  EXPECT_THAT(run(launched(2, {"true"}, {"--node-rank", "1"})).output, Mentions("from 0"));
  EXPECT_THAT(run(launched(2, {"true"}, {"--nodes", "2", "--master-addr", "head"})).output,
              Mentions("need --node-rank"));
  EXPECT_THAT(run(launched(2, {"true"}, {"--master-addr", "head"})).output,
              Mentions("give --nodes"));
  EXPECT_EQ(run(launched(2, {"true"}, {"--nodes", "1", "--master-addr", "head"})).code, 0);
}

TEST(RunCommand, ArgumentsArriveAsTyped) {
  const auto outcome =
      run(launched(1, {"printf", "<%s>", "a b", "$HOME;*", "", "-n", "--", "[x,y]", "[]", "--help"},
                   {"--no-label"}));
  EXPECT_THAT(outcome.output, Mentions("<a b><$HOME;*><><-n><--><[x,y]><[]><--help>"));
  EXPECT_THAT(run({program("shardwise"), "run", "-n", "1", "echo", "-n", "[a]", "--", "b"}).output,
              Mentions("[rank 0] [a] -- b\n"));
  EXPECT_THAT(run(launched(1, {"true"}, {"--nprocs"})).output,
              Mentions("unknown option `--nprocs`"));
}

TEST(RunCommand, SharesThreadsUnlessTheUserChose) {
  using namespace shardwise::tools;
  const Command print = launched(2, script("echo threads $OMP_NUM_THREADS.$MKL_NUM_THREADS."));
  const Command clean = {"env", "-u", "OMP_NUM_THREADS", "-u", "MKL_NUM_THREADS"};
  const auto threads = std::to_string(share_cores(usable_cores(), cpu_quota(), 2)[0].threads);
  EXPECT_THAT(run(clean + print).output, Mentions("threads " + threads + "." + threads + "."));
  EXPECT_THAT(run(clean + Command{"OMP_NUM_THREADS=7"} + print).output, Mentions("threads 7.."));
}

TEST(RunCommand, NamesTheFirstFailureAndEndsTheOthers) {
  const auto outcome = run(launched(
      3,
      script(
          "trap '' TERM; sleep 600 & echo process $! process $$; [ $RANK = 1 ] && exit 7; wait")));
  EXPECT_EQ(outcome.code, 7);
  EXPECT_THAT(outcome.output, testing::EndsWith("the job failed: rank 1 exited with code 7\n"));
  expect_all_gone(outcome.output, 6);
}

TEST(RunCommand, NobodyWaitsForARankThatExitedWithoutItsManager) {
  for (const std::string quitter : {"0", "2"}) {
    const Command unless_quitter = script("[ $RANK = " + quitter + " ] || exec \"$0\" \"$@\"");
    const auto outcome =
        Process(launched(3, unless_quitter + scenario("sums", "{timeout_seconds: never}", {"1"})))
            .finish(60);
    EXPECT_EQ(outcome.code, 1);
    EXPECT_THAT(outcome.output,
                Mentions("PeerError", "rank " + quitter + " exited without making"));
  }
}

TEST(RunCommand, PassesCtrlCOn) {
  Process job(
      launched(2, script("trap 'echo saved; exit 0' INT; echo ready; while :; do sleep 1; done")));
  job.await_output("[rank 0] ready");
  job.await_output("[rank 1] ready");
  job.signal(SIGINT);
  const auto outcome = job.finish();
  EXPECT_EQ(outcome.code, 130);
  EXPECT_THAT(outcome.output, Mentions("[rank 0] saved", "[rank 1] saved"));
}

TEST(RunCommand, RanksStopAndGoOnWithIt) {
  Process job(launched(2, script("echo process $$.; exec sleep 600")));
  job.await_output("[rank 0] process");
  auto ids = numbers_after(job.await_output("[rank 1] process"), "process ");
  ids.push_back(job.id());
  const auto stopped = [&] {
    return std::ranges::count_if(ids, [](double id) { return is_stopped(static_cast<pid_t>(id)); });
  };
  for (int round = 0; round < 2; ++round) {
    job.signal(SIGTSTP);
    EXPECT_TRUE(eventually(10, [&] { return stopped() == 3; }));
    job.signal(SIGCONT);
    EXPECT_TRUE(eventually(10, [&] { return stopped() == 0; }));
  }
}

TEST(RunCommand, AStoppedRankIsWokenToEnd) {
  for (const int number : {SIGHUP, SIGQUIT, SIGTERM}) {
    Process job(launched(
        1, script("trap 'echo saved; exit' HUP QUIT TERM; echo process $$; kill -STOP $$")));
    const auto id =
        static_cast<pid_t>(numbers_after(job.await_output("process"), "process ").at(0));
    ASSERT_TRUE(eventually(10, [&] { return is_stopped(id); }));
    job.signal(number);
    const auto outcome = job.finish(20);
    EXPECT_EQ(outcome.code, 128 + number);
    EXPECT_THAT(outcome.output, Mentions("saved"));
  }
}

TEST(RunCommand, ARankThatIgnoresASignalIsKilledAfterTheShutdownTimeout) {
  auto command = launched(1, script("trap '' TERM; echo ready; while :; do sleep 1; done"));
  command.insert(std::ranges::find(command, "run") + 1, "--shutdown-timeout=0.2");
  Process job(command);
  job.await_output("ready");
  job.signal(SIGTERM);
  EXPECT_EQ(job.finish(20).code, 128 + SIGTERM);
}

TEST(RunCommand, ASecondSignalKillsButAnEchoOfTheFirstDoesNot) {
  Process job(
      launched(1, script("trap 'sleep 1; echo saved' INT; echo ready; while :; do sleep 1; done")));
  job.await_output("ready");
  job.signal(SIGSTOP);  // so that it finds both at once
  job.signal(SIGINT);
  job.signal(SIGTERM);
  job.signal(SIGCONT);
  job.await_output("saved");
  job.signal(SIGINT);
  EXPECT_EQ(job.finish(20).code, 130);
}

TEST(RunCommand, AStalledReaderDoesNotKeepItFromEndingRanks) {
  const Scratch folder;
  const std::string note = folder.write("note", "");
  // Rank 0 fills the pipe, which nobody reads meanwhile.
  Process job(launched(2, script("[ $RANK = 1 ] && sleep 1 && exit 7; "
                                 "trap 'echo ended > \"$0\"; exit' TERM; yes & wait") +
                              Command{note}));
  EXPECT_TRUE(eventually(20, [&] { return !std::filesystem::is_empty(note); }));
  const auto outcome = job.finish();
  EXPECT_EQ(outcome.code, 7);
  EXPECT_THAT(outcome.output, testing::EndsWith("rank 1 exited with code 7\n"));
}

TEST(RunCommand, AFrozenTerminalDoesNotKeepItFromEndingRanks) {
  const Scratch folder;
  const std::string note = folder.write("note", "");
  const Command on_unread_terminal = {"python3", "-c",
                                      "import os, sys; ours, theirs = os.openpty(); "
                                      "os.set_inheritable(ours, True); os.dup2(theirs, 1); "
                                      "os.execv(sys.argv[1], sys.argv[1:])"};
  Process job(on_unread_terminal +
              launched(2, script("[ $RANK = 1 ] && sleep 1 && exit 7; "
                                 "trap 'echo ended > \"$0\"; exit' TERM; yes & wait") +
                              Command{note}));
  EXPECT_TRUE(eventually(20, [&] { return !std::filesystem::is_empty(note); }));
  job.signal(SIGINT);
  EXPECT_EQ(job.finish(20).code, 7);
}

TEST(RunCommand, AClosedOrAbandonedOutputEndsNoOtherStream) {
  const Command both = launched(1, script("echo out; echo error >&2"));
  const auto closed = run(script("exec \"$0\" \"$@\" >&-") + both);
  EXPECT_EQ(closed.code, 0);
  EXPECT_THAT(closed.output, Mentions("[rank 0] error\n"));
  EXPECT_THAT(run(script("\"$0\" \"$@\" | head -n 1") + launched(1, {"yes"})).output,
              Mentions("[rank 0] y\n", "the job failed"));
}

TEST(RunCommand, AFullDiskIsNamedAndEndsTheJob) {
  const Command to_full_disk = script("exec \"$0\" \"$@\" >/dev/full");
  const std::string layout = SHARDWISE_SOURCE_DIR "/configs/tensor2.yaml";
  for (const Command& command : {launched(2, script("echo once")), launched(2, {"yes"}),
                                 launched(2, script("echo once; exec sleep 600")),
                                 Command{program("shardwise"), "layout", layout, "-n", "2"}}) {
    const auto outcome = Process(to_full_disk + command).finish(20);
    EXPECT_EQ(outcome.code, 1);
    EXPECT_THAT(outcome.output, testing::EndsWith("output: No space left on device\n"));
  }
}

TEST(RunCommand, ATerminalGetsUnfinishedLines) {
  const Scratch folder;
  const Command on_terminal = {"python3", "-c", "import pty, sys; pty.spawn(sys.argv[1:])"};
  Process job(
      on_terminal +
      launched(1,
               script("printf 'name? '; until [ -e \"$0/go\" ]; do sleep 0.05; done; echo thanks") +
                   Command{folder.path()}));
  job.await_output("[rank 0] name? ");
  folder.write("go", "");
  EXPECT_THAT(job.finish().output, Mentions("[rank 0] name? thanks"));
}

TEST(RunCommand, KillingTheLauncherEndsItsRanks) {
  Process job(launched(2, script("echo process $$; exec sleep 600")));
  job.await_output("[rank 0] process");
  job.await_output("[rank 1] process");
  job.signal(SIGKILL);
  expect_all_gone(job.finish().output, 2);
}

TEST(RunCommand, AMissingProgramIsNamed) {
  const auto outcome = run(launched(2, {"./no-such-program"}));
  EXPECT_EQ(outcome.code, 1);
  EXPECT_THAT(outcome.output, Mentions("cannot start `./no-such-program`", "No such file"));
  EXPECT_NE(run(launched(0, {"true"})).code, 0);
}

TEST(RunCommand, EightLaunchesAtOnceAllSucceed) {
  std::list<Process> jobs;
  for (int i = 0; i < 8; ++i) {
    const char* layout = i % 2 == 0 ? "{backend: shm}" : "{backend: gloo}";
    jobs.emplace_back(launched(2, scenario("sums", layout, {"10"})));
  }
  for (Process& job : jobs) {
    const auto outcome = job.finish();
    EXPECT_EQ(outcome.code, 0) << outcome.output;
  }
}

TEST(LayoutCommand, PrintsTheGridOrJson) {
  const Command command = {program("shardwise"), "layout",
                           SHARDWISE_SOURCE_DIR "/configs/tensor2.yaml", "-n"};
  EXPECT_EQ(run(command + Command{"4", "--json"}).output,
            R"({"world":[[0,1,2,3]],"data":[[0,2],[1,3]],"model":[[0,1],[2,3]],)"
            R"("tensor":[[0,1],[2,3]]})"
            "\n");
  EXPECT_THAT(run(command + Command{"4"}).output,
              Mentions("4 ranks = data 2 x tensor 2", "   3     1       1\n", "data: {0,2} {1,3}"));
  const auto misfit = run(command + Command{"3"});
  EXPECT_EQ(misfit.code, 1);
  EXPECT_THAT(misfit.output, Mentions("tensor2.yaml:3:", "multiple of 2", "are 3"));
}

TEST(LayoutCommand, ShowsTheStagesAndDrawsTheSchedule) {
  const Scratch folder;
  folder.write("a.yaml",
               "parallel: {pipeline: 2, pipeline_schedule: Zero-Bubble, pipeline_layers: [3, 1]}");
  const Command command = {program("shardwise"), "layout", folder.path() / "a.yaml", "-n", "4"};
  EXPECT_THAT(run(command + Command{"--micro-batches", "2"}).output,
              Mentions("data 2 x pipeline 2 x tensor 1", "stage 0: ranks 0, 2; layers 0 to 2\n",
                       "stage 1: ranks 1, 3; layer 3\n", "stage 0  F0 F1 .  B0 W0 B1 W1\n",
                       "stage 1  .  F0 B0 F1 B1 W0 W1\n", "idle: 14.3% of a step (1f1b: 33.3%)"));
  EXPECT_THAT(run(command + Command{"-m", "256"}).output, Mentions("stage 0  FF.BWFBW"));
  EXPECT_NE(run(command + Command{"-m", "257"}).code, 0);
  folder.write("a.yaml", "parallel: {axes: {pipeline: 2}}");
  EXPECT_THAT(run(command).output, Mentions("only a name"));
  EXPECT_THAT(run(command + Command{"-m", "2"}).output, Mentions("one stage"));
}

}  // namespace
