#include <ATen/cuda/Sleep.h>
#include <c10/core/AutogradState.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>

#include "support/gpu.h"
#include "support/warnings.h"

void keep_gpu_busy(double seconds) {
  constexpr double kCyclesPerSecond = 1.5e9;
  at::cuda::sleep(static_cast<int64_t>(seconds * kCyclesPerSecond));
}

int64_t count_host_waits(const std::function<void()>& step) {
  auto& state = c10::cuda::warning_state();
  state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN);
  const auto restore = c10::make_scope_exit(
      [&] { state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED); });
  // A warning from the end of a backward pass would stay on the GPU's thread.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const auto use_threads = c10::make_scope_exit(
      [] { c10::AutogradState::get_tls_state().set_multithreading_enabled(true); });
  Warnings warnings;
  step();
  const std::string_view each = "synchronizing CUDA operation";
  int64_t count = 0;
  for (size_t at = 0; (at = warnings.text.find(each, at)) != std::string::npos; ++at) ++count;
  return count;
}
