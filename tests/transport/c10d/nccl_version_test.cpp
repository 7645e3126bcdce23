#include "transport/c10d/nccl_version.h"

#include "support/errors.h"

namespace {

using shardwise::detail::check_nccl_header;

constexpr uint64_t kVersion2_28_9 = 0x0002'001c'0009;

TEST(NcclHeader, MayBeAsNewAsLibTorchsOrNewer) {
  EXPECT_NO_THROW(check_nccl_header(2, 28, kVersion2_28_9));
  EXPECT_NO_THROW(check_nccl_header(2, 30, kVersion2_28_9));
  EXPECT_NO_THROW(check_nccl_header(3, 0, kVersion2_28_9));
}

TEST(NcclHeader, AnOlderOneIsRefusedWithBothVersions) {
  EXPECT_THAT(error_of<shardwise::ConfigError>([] { check_nccl_header(2, 27, kVersion2_28_9); }),
              Mentions("NCCL 2.27", "LibTorch with 2.28", "NCCL_INCLUDE_DIR"));
}

}  // namespace
