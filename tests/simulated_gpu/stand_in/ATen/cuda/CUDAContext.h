#pragma once

// The part of LibTorch's header of this name that Shardwise uses.

#include <c10/core/Device.h>

struct cudaDeviceProp {
  struct {
    char bytes[16];
  } uuid;
};

namespace at::cuda {

const cudaDeviceProp* getDeviceProperties(c10::DeviceIndex index);

}  // namespace at::cuda
