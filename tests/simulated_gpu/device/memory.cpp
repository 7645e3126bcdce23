#include "simulated_gpu/device/memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <mutex>

namespace simulated {
namespace {

/// No mapped address has this bit, on x86-64 or on aarch64.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 55;

void* flip_device_bit(const void* address) {
  if (address == nullptr) return nullptr;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kDeviceBit);
}

struct Use {
  std::string_view kernel;
  Launch launch;
  size_t begin;  // in bytes. For a view with gaps, the gaps count too.
  size_t end;
  bool writes;
};

struct Block {
  c10::Storage host;
  /// The stream that allocated it, and those that `record_stream` has named. LibTorch's caching
  /// allocator hands the memory out again as soon as these have finished with it.
  std::vector<c10::Stream> streams;
  std::vector<Use> uses = {};
};

std::mutex mutex;        // for all blocks, and what follows
std::string early_free;  // a deleter cannot throw, so the next kernel does

void free_block(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  VectorClock finished;
  for (const c10::Stream stream : block->streams) finished.join(clock_of(stream));
  for (const Use& use : block->uses) {
    if (finished.follows(use.launch)) continue;
    const std::lock_guard lock(mutex);
    early_free = c10::str("a tensor was freed while ", use.kernel,
                          " may still use it on another stream; record_stream is missing");
  }
}

Block& block_of(const c10::DataPtr& memory) {
  auto* block = memory.cast_context<Block>(free_block);
  TORCH_CHECK(block != nullptr, "simulated GPU: this memory did not come from its allocator");
  return *block;
}

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return adopt({c10::Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator(), true},
                 current_device());
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(host_address(to), host_address(from), bytes);
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static DeviceAllocator allocator;
  return &allocator;
}

c10::DataPtr adopt(c10::Storage host, c10::Device device) {
  void* address = flip_device_bit(host.data());
  return {address, new Block{std::move(host), {current_stream(device)}}, free_block, device};
}

const c10::Storage& host_storage(const c10::Storage& storage) {
  return block_of(storage.data_ptr()).host;
}

void* host_address(const void* address) { return flip_device_bit(address); }

void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
  const std::lock_guard lock(mutex);
  auto& streams = block_of(memory).streams;
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

Kernel::Kernel(std::string_view name, c10::Stream stream)
    : name_(name), launch_(launch_on(stream)), clock_(clock_of(stream)) {
  const std::lock_guard lock(mutex);
  TORCH_CHECK(early_free.empty(), "simulated GPU: ", std::exchange(early_free, {}));
}

void Kernel::use(const at::Tensor& x, bool writes) {
  if (x.numel() == 0) return;
  const size_t begin = x.storage_offset() * x.itemsize();
  const size_t end = begin + at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize());
  const std::lock_guard lock(mutex);
  std::vector<Use>& uses = block_of(x.storage().data_ptr()).uses;
  for (const Use& earlier : uses) {
    if (earlier.end <= begin || end <= earlier.begin || !(writes || earlier.writes)) continue;
    if (earlier.launch.stream == launch_.stream && earlier.launch.number == launch_.number)
      continue;
    TORCH_CHECK(clock_.follows(earlier.launch), "simulated GPU: ", name_,
                writes ? " writes" : " reads", " a tensor that ", earlier.kernel,
                earlier.writes ? " writes" : " reads",
                " on another stream, and its own stream has not waited for that one");
    dependencies_.push_back(earlier.launch);
  }
  // Whatever must follow such an earlier use must also follow this one. A read replaces only the
  // reads of its own stream, since a queued kernel on another one may not have run yet.
  std::erase_if(uses, [&](const Use& earlier) {
    return begin <= earlier.begin && earlier.end <= end &&
           (writes || (!earlier.writes && earlier.launch.stream == launch_.stream));
  });
  uses.push_back({name_, launch_, begin, end, writes});
}

void Kernel::await_inputs() const {
  for (const Launch launch : dependencies_) await_queued(launch);
}

}  // namespace simulated
