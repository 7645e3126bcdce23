// Built in place of nccl_connection.cpp when LibTorch has no NCCL.

#include "shardwise/errors.h"
#include "transport/c10d/nccl_connection.h"

namespace shardwise::detail {

bool nccl_is_built() { return false; }

std::string gpu_identity(c10::Device) { return {}; }

std::shared_ptr<NcclCommunicators> make_nccl_communicators(const Members&, c10::Device, bool) {
  throw ConfigError("this build of Shardwise has no NCCL");
}

std::unique_ptr<C10dConnection> make_nccl_connection(const std::shared_ptr<NcclCommunicators>&,
                                                     const std::string&, const Members&,
                                                     Transport&) {
  throw ConfigError("this build of Shardwise has no NCCL");
}

}  // namespace shardwise::detail
