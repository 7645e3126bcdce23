#pragma once

#include <cstdint>
#include <utility>

#include "shardwise/errors.h"
#include "util/text.h"

namespace shardwise::detail {

/// Throws if nccl.h, whose version is `major.minor`, is older than the one that LibTorch was built
/// with. ProcessGroupNCCL's options hold NCCL's configuration, which grows with each version, so we
/// would allocate too little for LibTorch to fill. `of_libtorch` is `torch::cuda::nccl::version()`.
inline void check_nccl_header(uint64_t major, uint64_t minor, uint64_t of_libtorch) {
  const std::pair needed(of_libtorch >> 32, of_libtorch >> 16 & 0xffff);
  if (std::pair(major, minor) >= needed) return;
  throw ConfigError(concat("Shardwise was built with the nccl.h of NCCL ", major, ".", minor,
                           ", but LibTorch with ", needed.first, ".", needed.second,
                           "; build Shardwise again, with NCCL_INCLUDE_DIR set to the headers of "
                           "that version"));
}

}  // namespace shardwise::detail
