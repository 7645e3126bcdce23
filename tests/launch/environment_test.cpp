#include "launch/environment.h"

#include "shardwise/errors.h"
#include "support/errors.h"
#include "support/process.h"

namespace {

using shardwise::detail::Launch;

std::optional<Launch> detect(const Variables& variables) {
  return shardwise::detail::detect_launch([&](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? nullptr : found->second.c_str();
  });
}

std::string refusal(const Variables& variables) {
  return error_of<shardwise::ConfigError>([&] { detect(variables); });
}

Variables with(Variables variables, const Variables& others) {
  variables.insert(others.begin(), others.end());
  return variables;
}

const Variables kSlurmStep = {{"SLURM_PROCID", "5"},  {"SLURM_STEP_NUM_TASKS", "8"},
                              {"SLURM_LOCALID", "1"}, {"SLURM_STEP_NODELIST", "n[007-009,012],m1"},
                              {"SLURM_JOB_ID", "77"}, {"SLURM_STEP_ID", "0"}};
const Variables kMpich = {
    {"PMI_RANK", "1"}, {"PMI_SIZE", "2"}, {"MPI_LOCALRANKID", "1"}, {"MPI_LOCALNRANKS", "2"}};

TEST(Environment, AnInnerLauncherBeatsSlurm) {
  const auto launch =
      detect(with(plain_rank(3, 4, 1234), with({{"SLURM_NTASKS", "1"}}, kSlurmStep)));
  EXPECT_EQ(launch->rank, 3);
  EXPECT_EQ(launch->size, 4);
  EXPECT_EQ(launch->local_rank, std::nullopt);  // Slurm's is of another family
  EXPECT_EQ(launch->master_port, 1234);
  EXPECT_EQ(detect(with(kMpich, kSlurmStep))->size, 2);
}

TEST(Environment, OnlyTorchrunsFamilyHasAServedStore) {
  const Variables agent = {{"TORCHELASTIC_USE_AGENT_STORE", "True"}};
  EXPECT_TRUE(detect(with(agent, plain_rank(0, 2, 1)))->launcher_serves_store);
  EXPECT_FALSE(detect(plain_rank(0, 2, 1))->launcher_serves_store);
  EXPECT_FALSE(detect(with(agent, kMpich))->launcher_serves_store);
}

TEST(Environment, ASlurmStepGivesHostAndPort) {
  const auto launch = detect(kSlurmStep);
  EXPECT_EQ(launch->rank, 5);
  EXPECT_EQ(launch->size, 8);
  EXPECT_EQ(launch->local_rank, 1);
  EXPECT_EQ(launch->master_address, "n007");
  EXPECT_NE(detect(with({{"SLURM_STEP_ID", "1"}}, kSlurmStep))->master_port, launch->master_port);
  EXPECT_EQ(detect(with({{"SLURM_PROCID", "0"}}, kSlurmStep))->master_port, launch->master_port);
  const auto host_of = [](const std::string& list) {
    return detect(with({{"SLURM_STEP_NODELIST", list}}, kSlurmStep))->master_address;
  };
  EXPECT_EQ(host_of("gpu-a,gpu-b"), "gpu-a");
  EXPECT_EQ(host_of("r[1-2]n[03,07]-ib"), "r1n03-ib");
  EXPECT_EQ(host_of("only"), "127.0.0.1");
  EXPECT_EQ(detect(with({{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}}, kSlurmStep))->master_address,
            "n007");
}

TEST(Environment, ABatchScriptWithoutSrunIsNoLauncher) {
  EXPECT_FALSE(detect({}));
  EXPECT_FALSE(detect({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}, {"SLURM_LOCALID", "0"}}));
}

TEST(Environment, MpiNeedsAnAddressOnlyAcrossHosts) {
  EXPECT_EQ(detect(kMpich)->master_address, "127.0.0.1");
  EXPECT_EQ(detect(kMpich)->local_rank, 1);
  const Variables spread = {{"OMPI_COMM_WORLD_RANK", "2"},
                            {"OMPI_COMM_WORLD_SIZE", "4"},
                            {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}};
  EXPECT_THAT(refusal(spread), Mentions("MASTER_ADDR"));
  EXPECT_EQ(detect(with({{"MASTER_ADDR", "head"}}, spread))->master_address, "head");
}

TEST(Environment, AnExportedWorldSizeMayRepeatTheLaunchers) {
  EXPECT_EQ(detect(with({{"WORLD_SIZE", "8"}}, kSlurmStep))->rank, 5);
  EXPECT_EQ(detect(with({{"WORLD_SIZE", "2"}}, kMpich))->rank, 1);
  EXPECT_THAT(refusal(with({{"WORLD_SIZE", "16"}}, kSlurmStep)), Mentions("but RANK is not"));
}

TEST(Environment, BadValuesAreNamed) {
  EXPECT_THAT(refusal(with({{"MASTER_ADDR", "head:29500"}}, kMpich)), Mentions("has a port"));
  EXPECT_EQ(detect(with({{"MASTER_ADDR", "::1"}}, kMpich))->master_address, "::1");
  EXPECT_THAT(refusal({{"RANK", "0"}}), Mentions("RANK is set but WORLD_SIZE is not"));
  EXPECT_THAT(refusal(plain_rank(4, 4, 1)), Mentions("RANK is `4`", "0 to 3"));
  EXPECT_THAT(refusal(plain_rank(0, 2, 70000)), Mentions("MASTER_PORT"));
  EXPECT_THAT(refusal({{"RANK", "0"}, {"WORLD_SIZE", "two"}}), Mentions("WORLD_SIZE is `two`"));
  EXPECT_THAT(refusal({{"PMI_ID", "0"}, {"PMI_PORT", "h:1"}}), Mentions("port mode"));
}

}  // namespace
