// Built in place of nccl_connection.cpp when LibTorch has no NCCL.

#include "shardwise/errors.h"
#include "transport/c10d/nccl_connection.h"

namespace shardwise::detail {

bool nccl_is_built() { return false; }

std::string gpu_identity(c10::Device) { return {}; }

std::shared_ptr<NcclHub> make_nccl_hub(const Members&, c10::Device, bool) {
  throw ConfigError("this build of Shardwise has no NCCL");
}

std::unique_ptr<Link> make_nccl_link(const std::shared_ptr<NcclHub>&, const Members&, Transport&) {
  throw ConfigError("this build of Shardwise has no NCCL");
}

}  // namespace shardwise::detail
