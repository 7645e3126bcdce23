#pragma once

// The part of LibTorch's header of this name that Shardwise uses.

#include <cstdint>

namespace torch::cuda::nccl {

/// The NCCL that LibTorch was built with: major << 32 | minor << 16 | patch.
std::uint64_t version();

}  // namespace torch::cuda::nccl
