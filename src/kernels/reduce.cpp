#include "kernels/reduce.h"

#include "kernels/reduce_body.h"

namespace shardwise::detail {

Kernel find_portable_kernel(Element element, ReduceOp op) { return find_kernel(element, op); }

const std::vector<KernelSet>& kernel_sets() {
  static const std::vector<KernelSet> sets = [] {
    std::vector<KernelSet> usable;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
      usable.push_back({"avx512", find_avx512_kernel});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) {
      usable.push_back({"avx2", find_avx2_kernel});
    }
#endif
    usable.push_back({"portable", find_portable_kernel});
    return usable;
  }();
  return sets;
}

}  // namespace shardwise::detail
