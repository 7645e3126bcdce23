#include <ATen/core/dispatch/Dispatcher.h>

#include "support/gpu.h"
#include "support/simulation.h"

void keep_gpu_busy(double seconds) {
  c10::Dispatcher::singleton()
      .findSchemaOrThrow("simulated::sleep", "")
      .typed<void(double)>()
      .call(seconds);
}

int64_t count_host_waits(const std::function<void()>& step) {
  const int64_t before = simulated_count("host_waits");
  step();
  return simulated_count("host_waits") - before;
}
