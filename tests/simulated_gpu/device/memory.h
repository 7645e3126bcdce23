#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

#include "simulated_gpu/device/streams.h"

// The simulated GPUs' memory. A block's bytes are in a CPU storage, but a CUDA tensor points at an
// address that is not mapped, so the host crashes if it reads one. Each block remembers the kernels
// that have used it.
namespace simulated {

c10::Allocator* device_allocator();

/// Device memory on the current stream of `device`, whose bytes are those of `host`.
c10::DataPtr adopt(c10::Storage host, c10::Device device);
/// The CPU storage that holds the bytes of `storage`.
const c10::Storage& host_storage(const c10::Storage& storage);

/// Where the bytes at a device address really are.
void* host_address(const void* address);

/// Tells the allocator that `stream` uses this memory, as `Tensor::record_stream` does.
void record_stream(const c10::DataPtr& memory, c10::Stream stream);

/// One kernel, as its tensors see it.
class Kernel {
 public:
  /// Takes the next place on `stream`. It throws if memory was freed too early since the last one.
  Kernel(std::string_view name, c10::Stream stream);

  /// Records that the kernel uses the dense tensor `x`. Throws if another stream wrote those bytes,
  /// or reads what this one writes, and this stream has not waited for it.
  void use(const at::Tensor& x, bool writes);

  /// For a kernel that runs on the launching thread: blocks until its tensors are ready.
  void await_inputs() const;
  Launch launch() const { return launch_; }

 private:
  std::string_view name_;  // of static storage duration
  Launch launch_;
  VectorClock clock_;
  std::vector<Launch> dependencies_;
};

}  // namespace simulated
