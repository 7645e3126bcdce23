// The demo under launchers that others wrote. torchrun and mpirun must be on the PATH.

#include "support/errors.h"
#include "support/process.h"

namespace {

const Command kTorchrun = {"torchrun",  "--nproc-per-node", "2",         "--local-addr",
                           "127.0.0.1", "--master-addr",    "127.0.0.1", "--no-python"};
const Variables kOneThread = {{"OMP_NUM_THREADS", "1"}, {"MKL_NUM_THREADS", "1"}};

Command torchrun(const Command& options, const Command& command) {
  return kTorchrun + Command{"--master-port", std::to_string(free_port())} + options + command;
}

/// The losses of a short demo on two ranks, then those of its one-process run.
std::vector<double> demo_losses(const std::function<Command(const Command&)>& launch) {
  const Scratch folder;
  const std::string layout = folder.write("layout.yaml", "parallel: {tensor: 2, device: cpu}");
  const auto outcome =
      run(launch({program("demo"), "--steps", "8", "--layout", layout}), kOneThread);
  EXPECT_EQ(outcome.code, 0);
  EXPECT_THAT(outcome.output, Mentions("with 2 ranks", "Transport: shm", "Sample:"));
  return numbers_after(outcome.output, "/8  loss ");
}

const std::vector<double>& our_losses() {
  static const auto losses = demo_losses([](const Command& demo) { return launched(2, demo); });
  return losses;
}

TEST(Demo, ItsLossFallsAsInOneProcess) {
  const auto& losses = our_losses();
  ASSERT_EQ(losses.size(), 16U);
  EXPECT_LT(losses[7], losses[0] - 1);
  for (size_t step = 0; step < 8; ++step) EXPECT_NEAR(losses[step], losses[8 + step], 2e-4);
}

TEST(Demo, ShortTextIsRefused) {
  const Scratch folder;
  const auto outcome = run({program("demo"), folder.write("short.txt", "hello")});
  EXPECT_EQ(outcome.code, 1);
  EXPECT_THAT(outcome.output, Mentions("5 bytes", "at least 65"));
}

TEST(Torchrun, GivesTheSameLosses) {
  EXPECT_EQ(demo_losses([](const Command& demo) { return torchrun({}, demo); }), our_losses());
}

TEST(Torchrun, ARestartWorks) {
  for (const std::string backend : {"shm", "gloo"}) {
    const auto outcome =
        run(torchrun({"--max-restarts", "1"}, scenario("restart", "{backend: " + backend + "}")));
    EXPECT_EQ(outcome.code, 0) << outcome.output;
    EXPECT_THAT(numbers_after(outcome.output, "exact on attempt "), testing::ElementsAre(1, 1));
  }
}

TEST(Mpirun, GivesTheSameLosses) {
  const Command mpirun = {"mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"};
  EXPECT_EQ(demo_losses([&](const Command& demo) { return mpirun + demo; }), our_losses());
}

}  // namespace
