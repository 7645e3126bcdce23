#include "support/errors.h"
#include "support/process.h"

namespace {

TEST(PyTorch, ItsOwnDdpGivesTheSameParameters) {
  const Scratch folder;
  const std::string record = folder.path() / "rank";
  const auto ours = run(launched(3, scenario("train_for_pytorch", "{}", {record})));
  ASSERT_EQ(ours.code, 0) << ours.output;
  const auto theirs = run(
      launched(3, {"python3", SHARDWISE_SOURCE_DIR "/tests/training/data_parallel/pytorch_ddp.py",
                   record}),
      {{"GLOO_SOCKET_IFNAME", "lo"}});
  EXPECT_EQ(theirs.code, 0) << theirs.output;
  EXPECT_THAT(numbers_after(theirs.output, "difference "),
              testing::AllOf(testing::SizeIs(3), testing::Each(testing::Lt(1e-10))));
}

}  // namespace
