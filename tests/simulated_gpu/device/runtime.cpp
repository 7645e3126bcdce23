// Tells LibTorch that there is a CUDA device: its streams, events, allocator and generators. With
// these, the autograd engine starts a thread for each device, as it does for real ones.

#include <ATen/cuda/CUDAContext.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "simulated_gpu/device/generator.h"
#include "simulated_gpu/device/memory.h"

namespace simulated {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

void synchronize_device(DeviceIndex index) {
  VectorClock all;
  for (c10::StreamId id = 0; id <= kPoolStreams; ++id) {
    all.join(clock_of(Stream(Stream::UNSAFE, resolve({c10::kCUDA, index}), id)));
  }
  synchronize(all);
}

/// An event that was never recorded is null, and has finished.
VectorClock as_clock(void* event) {
  return event != nullptr ? *static_cast<VectorClock*>(event) : VectorClock();
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return device_count(); }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { set_current_device(device); }
  void uncheckedSetDevice(Device device) const noexcept override { set_current_device(device); }
  Device exchangeDevice(Device device) const override {
    const Device before = current_device();
    set_current_device(device);
    return before;
  }
  void synchronizeDevice(DeviceIndex index) const override { synchronize_device(index); }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override { return default_stream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return next_pool_stream(device);
  }
  Stream exchangeStream(Stream stream) const override {
    const Stream before = current_stream(stream.device());
    set_current_stream(stream);
    return before;
  }
  bool queryStream(const Stream& stream) const override { return query(clock_of(stream)); }
  void synchronizeStream(const Stream& stream) const override { synchronize(clock_of(stream)); }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    record_stream(memory, stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex index,
              c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(),
                "simulated GPU: an event was recorded on two devices");
    destroyEvent(std::exchange(*event, new VectorClock(clock_of(stream))), index);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<VectorClock*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    make_wait(stream, as_clock(event));
  }
  bool queryEvent(void* event) const override { return query(as_clock(event)); }
  void synchronizeEvent(void* event) const override { synchronize(as_clock(event)); }
};

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}

  void init() const override { c10::SetAllocator(c10::kCUDA, device_allocator()); }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return hasCUDA(); }
  bool hasCUDA() const override { return device_count() > 0; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count(); }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex getCurrentDevice() const override { return simulated::current_device().index(); }
  DeviceIndex current_device() const override { return getCurrentDevice(); }
  void deviceSynchronize(DeviceIndex index) const override { synchronize_device(index); }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetDefaultCPUAllocator();
  }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator({c10::kCUDA, index});
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator({c10::kCUDA, index});
  }
};

}  // namespace
}  // namespace simulated

namespace at {

C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, simulated::Hooks)

const cudaDeviceProp* cuda::getDeviceProperties(c10::DeviceIndex index) {
  static const std::array<cudaDeviceProp, simulated::kMaxDevices> all = {
      {{{"first"}}, {{"second"}}}};
  return &all[simulated::resolve({kCUDA, index}).index()];
}

}  // namespace at
