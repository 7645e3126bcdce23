#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "layers/dropout_mask.h"

namespace shardwise::detail {
namespace {

constexpr int kThreads = 256;
constexpr int kElementsEach = 4;

__global__ void mask_kernel(MaskParams params) {
  const int64_t total = params.rows * params.columns;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kElementsEach;
  if (first >= total) return;
  fill_mask(params, first, first + kElementsEach < total ? first + kElementsEach : total);
}

}  // namespace

void fill_mask_on_gpu(const MaskParams& params) {
  constexpr int64_t kPerBlock = int64_t{kThreads} * kElementsEach;
  const auto blocks = static_cast<unsigned>((params.rows * params.columns - 1) / kPerBlock + 1);
  mask_kernel<<<blocks, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(params);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace shardwise::detail
