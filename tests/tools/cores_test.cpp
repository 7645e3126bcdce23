#include "cores.h"

#include "support/errors.h"
#include "support/process.h"

namespace {

using namespace shardwise::tools;
using testing::Each;
using testing::ElementsAre;
using testing::Field;
using testing::IsEmpty;

const std::vector<std::vector<int>> kEightCores = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}};

TEST(Cores, RanksGetEqualShares) {
  const auto four = share_cores(kEightCores, {}, 4);
  EXPECT_THAT(four, Each(Field(&Share::threads, 2)));
  EXPECT_THAT(four[3].cpus, ElementsAre(6, 7));
  const auto three = share_cores(kEightCores, {}, 3);
  EXPECT_THAT(three, Each(Field(&Share::threads, 2)));
  EXPECT_THAT(three[2].cpus, ElementsAre(4, 5));
}

TEST(Cores, SiblingThreadsStayTogetherWhileTheyCan) {
  const std::vector<std::vector<int>> cores = {{0, 2}, {1, 3}};
  EXPECT_THAT(share_cores(cores, {}, 2)[1].cpus, ElementsAre(1, 3));
  EXPECT_EQ(share_cores(cores, {}, 2)[1].threads, 1);
  EXPECT_THAT(share_cores(cores, {}, 4)[1].cpus, ElementsAre(2));
}

TEST(Cores, TooFewCoresOrAQuotaMeansNoPinning) {
  EXPECT_THAT(share_cores(kEightCores, {}, 9),
              Each(AllOf(Field(&Share::threads, 1), Field(&Share::cpus, IsEmpty()))));
  EXPECT_THAT(share_cores(kEightCores, 4.5, 2),
              Each(AllOf(Field(&Share::threads, 2), Field(&Share::cpus, IsEmpty()))));
}

TEST(Cores, TheTightestQuotaOfEitherCgroupVersionCounts) {
  const Scratch root;
  root.write("proc/self/cgroup", "0::/jobs/mine\n");
  root.write("sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), 2.5);
  root.write("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(cpu_quota(root.path()), 3);
}

}  // namespace
