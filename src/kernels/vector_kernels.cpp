// Highway compiles this file once for each instruction set. Only its headers are used, so an
// installed Shardwise does not need its library.

#include "kernels/vector_kernels.h"

#define HWY_IS_DEBUG_BUILD 0  // its assertions call into the library
#define HWY_DISABLE_PCLMUL_AES
#if defined(__x86_64__)
#define HWY_BASELINE_TARGETS HWY_SSE2
#define HWY_DISABLED_TARGETS (~(HWY_SSE2 | HWY_AVX2 | HWY_AVX3 | HWY_AVX3_ZEN4))
#else
#define HWY_DISABLED_TARGETS (HWY_ALL_SVE)
#define HWY_COMPILE_ONLY_STATIC
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/vector_kernels.cpp"
#include <hwy/foreach_target.h>

#include "kernels/gelu-inl.h"
#include "kernels/matmul_few_rows-inl.h"
#include "kernels/matmul_packed-inl.h"
#include "kernels/rows-inl.h"

namespace shardwise::detail::HWY_NAMESPACE {

inline VectorKernels kernels_named(const char* name) {
  return {name,      kMultipliesPairs, matmul_packed, matmul_few_rows,  gelu_tanh,
          normalize, activate,         exponentiate,  softmax_backward, add_weighted_rows};
}

}  // namespace shardwise::detail::HWY_NAMESPACE

#if HWY_ONCE
namespace shardwise::detail {

const std::vector<VectorKernels>& vector_kernels() {
  static const std::vector<VectorKernels> sets = [] {
    std::vector<VectorKernels> usable;
#if defined(__x86_64__)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                          __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi2");
    if (has_avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512cd")) {
#if HWY_TARGETS & HWY_AVX3_ZEN4
      // Every processor with these two has the rest of what Highway's target needs.
      if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi2")) {
        usable.push_back(N_AVX3_ZEN4::kernels_named("avx512_bf16"));
      }
#endif
      usable.push_back(N_AVX3::kernels_named("avx512"));
    }
    if (has_avx2) usable.push_back(N_AVX2::kernels_named("avx2"));
#elif defined(__aarch64__)
    usable.push_back(HWY_NAMESPACE::kernels_named("neon"));  // which every such processor has
#endif
    usable.push_back(HWY_NAMESPACE::kernels_named("portable"));
    return usable;
  }();
  return sets;
}

}  // namespace shardwise::detail
#endif
