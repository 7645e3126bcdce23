#include "shardwise/parallel/memory_pool.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Functions.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include "memory/page_pool.h"
#include "memory/pooled_tensor.h"

namespace shardwise {
namespace detail {
namespace {

/// The C library reuses smaller blocks well enough.
constexpr size_t kMinPooledBytes = 128 << 10;
/// The most idle memory that is cached for the collectives' outputs while no `MemoryPool` exists.
constexpr size_t kDefaultMaxIdleBytes = 256 << 20;

// None of these is ever destroyed, since tensors may be freed at any time during exit.
PagePool& pooled_pages() {
  static auto* const pages = [] {
    const auto unlock = [] { pooled_pages().mutex().unlock(); };
    pthread_atfork([] { pooled_pages().mutex().lock(); }, unlock, unlock);
    return new PagePool(kDefaultMaxIdleBytes);
  }();
  return *pages;
}

std::atomic<int> live_memory_pools = 0;
thread_local void (*new_tensor_observer)(const at::Tensor&) = nullptr;

template <bool kAlwaysPools>
struct PoolAllocator final : c10::Allocator {
  static PoolAllocator* instance() {
    static auto* const allocator = new PoolAllocator;
    return allocator;
  }

  static void release(void* address) {
    if (address == nullptr) return;
    c10::profiledCPUMemoryReporter().Delete(address);
    const bool may_be_pooled = reinterpret_cast<uintptr_t>(address) % PagePool::kPage == 0;
    if (!may_be_pooled || !pooled_pages().deallocate(address)) c10::free_cpu(address);
  }

  c10::DataPtr allocate(size_t bytes) override {
    const bool pools = bytes >= kMinPooledBytes && (kAlwaysPools || live_memory_pools > 0);
    void* address = pools ? pooled_pages().allocate(bytes) : nullptr;
    if (address == nullptr) address = c10::alloc_cpu(bytes);  // which reports a lack of memory
    c10::profiledCPUMemoryReporter().New(address, bytes);
    return {address, address, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

at::Tensor new_like(const at::Tensor& like, at::IntArrayRef shape) {
  if (!like.is_cpu()) return at::empty(shape, like.options());
  // This bypasses the dispatcher, whose overhead is significant for a small collective.
  at::Tensor made = at::detail::empty_generic(shape, PoolAllocator<true>::instance(),
                                              c10::DispatchKeySet(c10::DispatchKey::CPU),
                                              like.scalar_type(), std::nullopt);
  if (new_tensor_observer != nullptr) new_tensor_observer(made);
  return made;
}

void observe_new_tensors(void (*observer)(const at::Tensor&)) { new_tensor_observer = observer; }

}  // namespace detail

// The allocator is never uninstalled, because oneDNN frees its tensors through the current one.
MemoryPool::MemoryPool() {
  if (detail::live_memory_pools++ > 0) return;
  detail::pooled_pages().set_max_idle_bytes(SIZE_MAX);
  c10::SetCPUAllocator(detail::PoolAllocator<false>::instance());
}

MemoryPool::~MemoryPool() {
  if (--detail::live_memory_pools == 0)
    detail::pooled_pages().set_max_idle_bytes(detail::kDefaultMaxIdleBytes);
}

}  // namespace shardwise
