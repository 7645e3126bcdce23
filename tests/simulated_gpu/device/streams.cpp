#include "simulated_gpu/device/streams.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <string_view>
#include <thread>

namespace simulated {
namespace {

struct QueuedKernel {
  Launch launch;
  std::function<void()> run;
};

struct Gpus {
  std::mutex mutex;
  std::condition_variable changed;
  VectorClock host;
  std::array<VectorClock, std::tuple_size_v<decltype(VectorClock::numbers)>> streams;
  std::deque<QueuedKernel> queue;  // a kernel stays until it has finished
  std::once_flag started;
  std::atomic<int64_t> host_waits = 0;
  std::atomic<int64_t> queries = 0;

  bool has_run(const VectorClock& event) const {
    return std::ranges::none_of(queue,
                                [&](const auto& next) { return event.follows(next.launch); });
  }

  void await(const VectorClock& event) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return has_run(event); });
  }

  [[noreturn]] void work_off_queue() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return !queue.empty(); });
      auto run = std::move(queue.front().run);
      lock.unlock();
      std::exchange(run, nullptr)();
      lock.lock();
      queue.pop_front();
      changed.notify_all();
    }
  }
};

/// Never destroyed, since its thread never ends.
Gpus& gpus() {
  static auto* const all = new Gpus;
  return *all;
}

thread_local c10::DeviceIndex device_index = 0;
thread_local std::array<c10::StreamId, kMaxDevices> stream_ids = {};

int index_of(c10::Stream stream) {
  return stream.device_index() * (kPoolStreams + 1) + static_cast<int>(stream.id());
}

}  // namespace

void VectorClock::join(const VectorClock& other) {
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = std::max(numbers[i], other.numbers[i]);
}

int device_count() {
  static const int count = [] {
    const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
    if (variable == nullptr) return kMaxDevices;
    const std::string_view list = variable;
    return list.empty() ? 0 : std::min<int>(kMaxDevices, 1 + std::ranges::count(list, ','));
  }();
  return count;
}

c10::Device current_device() { return {c10::kCUDA, device_index}; }

c10::Device resolve(c10::Device device) {
  if (!device.has_index()) device = current_device();
  TORCH_CHECK(device.index() < device_count(), "simulated GPU: there is no ", device);
  return device;
}

void set_current_device(c10::Device device) { device_index = resolve(device).index(); }

c10::Stream default_stream(c10::Device device) {
  return c10::Stream(c10::Stream::DEFAULT, resolve(device));
}

c10::Stream current_stream(c10::Device device) {
  device = resolve(device);
  return c10::Stream(c10::Stream::UNSAFE, device, stream_ids[device.index()]);
}

void set_current_stream(c10::Stream stream) { stream_ids[stream.device_index()] = stream.id(); }

c10::Stream next_pool_stream(c10::Device device) {
  static std::atomic<c10::StreamId> taken = 0;
  return c10::Stream(c10::Stream::UNSAFE, resolve(device), 1 + taken++ % kPoolStreams);
}

VectorClock clock_of(c10::Stream stream) {
  const std::lock_guard lock(gpus().mutex);
  VectorClock clock = gpus().streams[index_of(stream)];
  clock.join(gpus().host);
  return clock;
}

void make_wait(c10::Stream stream, const VectorClock& event) {
  const std::lock_guard lock(gpus().mutex);
  gpus().streams[index_of(stream)].join(event);
}

Launch launch_on(c10::Stream stream) {
  const int index = index_of(stream);
  const std::lock_guard lock(gpus().mutex);
  return {index, ++gpus().streams[index].numbers[index]};
}

void queue_kernel(Launch launch, std::function<void()> kernel) {
  std::call_once(gpus().started, [] { std::thread(&Gpus::work_off_queue, &gpus()).detach(); });
  const std::lock_guard lock(gpus().mutex);
  gpus().queue.push_back({launch, std::move(kernel)});
  gpus().changed.notify_all();
}

bool query(const VectorClock& event) {
  ++gpus().queries;
  const std::lock_guard lock(gpus().mutex);
  return gpus().has_run(event);
}

void synchronize(const VectorClock& event) {
  ++gpus().host_waits;
  gpus().await(event);
  const std::lock_guard lock(gpus().mutex);
  gpus().host.join(event);
}

void await_queued(Launch launch) {
  VectorClock only_it;
  only_it.numbers[launch.stream] = launch.number;
  gpus().await(only_it);
}

int64_t host_waits() { return gpus().host_waits; }

int64_t queries() { return gpus().queries; }

}  // namespace simulated
