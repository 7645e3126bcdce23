#include "launch/device.h"

#include <ATen/detail/CUDAHooksInterface.h>

#include "config/validation.h"
#include "transport/c10d/nccl_connection.h"
#include "util/text.h"

namespace shardwise::detail {

Gpus Gpus::detect() {
  const auto& cuda = at::detail::getCUDAHooks();
  return {cuda.isBuilt(), nccl_is_built(), cuda.hasCUDA() ? cuda.deviceCount() : 0};
}

c10::Device choose_device(const Layout& layout, int local_rank, const Gpus& gpus) {
  const bool wants_nccl = layout.backend == "nccl";
  if (layout.device == "cpu") return c10::kCPU;
  if (layout.device == "auto" && !wants_nccl && (gpus.count == 0 || layout.backend == "shm")) {
    return c10::kCPU;
  }

  const std::string key = wants_nccl ? "backend" : "device";
  const auto lacks = [&](const std::string& what) {
    reject(layout, key,
           concat("`", key, ": ", wants_nccl ? layout.backend : layout.device, "` needs ", what,
                  ", or write `", key, ": auto`"));
  };
  if (!gpus.built_with_cuda) lacks("CUDA, but this LibTorch is a CPU build; use a CUDA LibTorch");
  if (wants_nccl && !gpus.built_with_nccl) {
    lacks("NCCL, which this build lacks; build Shardwise against a LibTorch that has it");
  }
  if (gpus.count == 0)
    lacks("a GPU, but none is visible; check the driver and CUDA_VISIBLE_DEVICES");
  if (!layout.device.starts_with("cuda:")) {
    return {c10::kCUDA, static_cast<c10::DeviceIndex>(local_rank % gpus.count)};
  }
  const auto index = *parse_number<c10::DeviceIndex>(layout.device.substr(5));
  if (index >= gpus.count) {
    reject(layout, "device",
           concat("`device` is `", layout.device, "`, but the last visible GPU is cuda:",
                  gpus.count - 1, "; write `device: auto`"));
  }
  return {c10::kCUDA, index};
}

bool uses_nccl(const Layout& layout, c10::Device device, const Gpus& gpus) {
  return device.is_cuda() && gpus.built_with_nccl &&
         (layout.backend == "auto" || layout.backend == "nccl");
}

}  // namespace shardwise::detail
