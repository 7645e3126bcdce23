#pragma once

#include <c10/core/Stream.h>

#include <array>
#include <cstdint>
#include <functional>

// The order of work on the simulated GPUs.
//
// What is ordered and what has really run are kept apart. Each stream has a vector clock, which
// says what it has waited for, so a missing wait is found on every run and not by lucky timing.
// Most kernels really run at once, on the thread that launches them. Only those that take time
// (NCCL's, and `sleep`) go into a queue, which one thread works off in launch order.
namespace simulated {

constexpr int kMaxDevices = 2;
constexpr int kPoolStreams = 32;  // on each device, beside its default stream

/// A kernel's place in its stream.
struct Launch {
  int stream;  // counted over all devices
  uint64_t number;
};

/// For each stream, the number of its last kernel that is known to come earlier.
struct VectorClock {
  std::array<uint64_t, size_t{kMaxDevices} * (kPoolStreams + 1)> numbers = {};

  bool follows(Launch launch) const { return numbers[launch.stream] >= launch.number; }
  void join(const VectorClock& other);
};

c10::Device current_device();
void set_current_device(c10::Device device);
/// `device` with its index filled in. Throws if there is no such GPU.
c10::Device resolve(c10::Device device);
/// `kMaxDevices`, or fewer if CUDA_VISIBLE_DEVICES lists fewer.
int device_count();

c10::Stream default_stream(c10::Device device);
c10::Stream current_stream(c10::Device device);
void set_current_stream(c10::Stream stream);
c10::Stream next_pool_stream(c10::Device device);

/// What the next kernel on `stream` would follow. An event is one of these.
VectorClock clock_of(c10::Stream stream);
/// Later kernels on `stream` follow `event`. The host does not wait.
void make_wait(c10::Stream stream, const VectorClock& event);

/// Takes the next place on `stream`.
Launch launch_on(c10::Stream stream);
/// Runs `kernel`, which must not throw, after every kernel that was queued before it on any stream.
/// A real GPU may have no room for two NCCL kernels at once either.
void queue_kernel(Launch launch, std::function<void()> kernel);

/// Whether all that `event` follows has run. It counts as a query.
bool query(const VectorClock& event);
/// The host waits for `event`, and all later kernels follow it. It counts as a host wait.
void synchronize(const VectorClock& event);
/// Blocks until `launch` has run, as a full launch queue would. It orders nothing.
void await_queued(Launch launch);

int64_t host_waits();
int64_t queries();

}  // namespace simulated
