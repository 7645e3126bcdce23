#pragma once

#include <c10/core/Device.h>

#include <string>

#include "shardwise/config/layout.h"

namespace shardwise::detail {

/// The GPU support of this build, and the number of visible GPUs.
struct Gpus {
  bool built_with_cuda;
  bool built_with_nccl;
  int count;

  static Gpus detect();
};

/// The device for the rank that is number `local_rank` on its host. Throws `ConfigError` when the
/// layout asks for something that is not there.
c10::Device choose_device(const Layout& layout, int local_rank, const Gpus& gpus);

/// Whether tensors on `device` travel over NCCL, and not through host memory.
bool uses_nccl(const Layout& layout, c10::Device device, const Gpus& gpus);

}  // namespace shardwise::detail
