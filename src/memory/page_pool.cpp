#include "memory/page_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

namespace shardwise::detail {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kMinMappingBytes = 64 << 20;  // pages that are never touched cost nothing

size_t rounded_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

PagePool::~PagePool() { trim(0); }

void* PagePool::allocate(size_t bytes) {
  const size_t wanted = rounded_up(std::max<size_t>(bytes, 1), kPage);
  const std::lock_guard lock(mutex_);
  if (free_.lower_bound({wanted, nullptr}) == free_.end() && !grow(wanted)) return nullptr;
  const auto [length, address] = free_.extract(free_.lower_bound({wanted, nullptr})).value();
  Run& run = runs_.at(address);
  run = {wanted, run.mapping, false};
  if (length > wanted) {
    runs_[address + wanted] = {length - wanted, run.mapping, true};
    free_.emplace(length - wanted, address + wanted);
  }
  ASAN_UNPOISON_MEMORY_REGION(address, bytes);
  return address;
}

bool PagePool::deallocate(void* address) {
  const std::lock_guard lock(mutex_);
  const auto run = runs_.find(static_cast<std::byte*>(address));
  if (run == runs_.end()) return false;
  ASAN_POISON_MEMORY_REGION(address, run->second.bytes);
  run->second.is_free = true;
  free_.emplace(run->second.bytes, run->first);
  merge_with_next(run);
  if (run != runs_.begin()) merge_with_next(std::prev(run));
  if (most_idle_ != SIZE_MAX) trim(most_idle_);
  return true;
}

void PagePool::set_max_idle_bytes(size_t bytes) {
  const std::lock_guard lock(mutex_);
  most_idle_ = bytes;
  trim(bytes);
}

size_t PagePool::mapped_bytes() {
  const std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (const auto& mapping : mappings_) bytes += mapping.second;
  return bytes;
}

bool PagePool::grow(size_t bytes) {
  trim(0);  // every idle mapping is too small for this request
  const size_t length = rounded_up(std::max(bytes, kMinMappingBytes), kHugePage);
  void* const mapped =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return false;
  madvise(mapped, length, MADV_HUGEPAGE);
  ASAN_POISON_MEMORY_REGION(mapped, length);
  auto* const address = static_cast<std::byte*>(mapped);
  mappings_[address] = length;
  runs_[address] = {length, address, true};
  free_.emplace(length, address);
  return true;
}

void PagePool::trim(size_t most_idle) {
  size_t idle = 0;
  std::erase_if(mappings_, [&](const auto& mapping) {
    const auto& [address, length] = mapping;
    if (!free_.contains({length, address})) return false;
    if (length <= most_idle - idle) {
      idle += length;
      return false;
    }
    free_.erase({length, address});
    runs_.erase(address);
    ASAN_UNPOISON_MEMORY_REGION(address, length);
    munmap(address, length);
    return true;
  });
}

void PagePool::merge_with_next(Runs::iterator run) {
  const auto next = std::next(run);
  if (next == runs_.end() || !run->second.is_free || !next->second.is_free ||
      run->second.mapping != next->second.mapping)
    return;
  free_.erase({run->second.bytes, run->first});
  free_.erase({next->second.bytes, next->first});
  run->second.bytes += next->second.bytes;
  free_.emplace(run->second.bytes, run->first);
  runs_.erase(next);
}

}  // namespace shardwise::detail
