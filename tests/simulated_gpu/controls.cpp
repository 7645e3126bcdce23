// What tests can ask of the simulation. They are operators, so that a test program finds them by
// name and need not link this library. tests/support/gpu_simulated.cpp calls them.

#include <torch/library.h>

#include <thread>

#include "simulated_gpu/device/streams.h"
#include "simulated_gpu/nccl/sockets.h"

namespace simulated {
namespace {

void sleep(double seconds) {
  queue_kernel(launch_on(current_stream(current_device())),
               [seconds] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
}

TORCH_LIBRARY(simulated, library) {
  library.def("sleep", sleep);
  library.def("host_waits", host_waits);
  library.def("queries", queries);
  library.def("communicators", Sockets::count);
}

}  // namespace
}  // namespace simulated
