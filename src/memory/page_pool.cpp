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
/// Gaps between runs may take this much, and a sixteenth of the peak, before pages go back. Taking
/// them again costs a training step about 1% of its time, at most.
constexpr size_t kSlackBytes = 16 << 20;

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
  live_bytes_ += wanted;
  peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_);
  mark_resident(address, run);
  ASAN_UNPOISON_MEMORY_REGION(address, bytes);
  return address;
}

bool PagePool::deallocate(void* address) {
  const std::lock_guard lock(mutex_);
  const auto run = runs_.find(static_cast<std::byte*>(address));
  if (run == runs_.end()) return false;
  ASAN_POISON_MEMORY_REGION(address, run->second.bytes);
  run->second.is_free = true;
  live_bytes_ -= run->second.bytes;
  free_.emplace(run->second.bytes, run->first);
  merge_with_next(run);
  if (run != runs_.begin()) merge_with_next(std::prev(run));
  if (most_idle_ == SIZE_MAX) return true;
  trim(most_idle_);
  release_pages(live_bytes_ + most_idle_);
  return true;
}

void PagePool::set_max_idle_bytes(size_t bytes) {
  const std::lock_guard lock(mutex_);
  most_idle_ = bytes;
  trim(bytes);
  if (bytes != SIZE_MAX) release_pages(live_bytes_ + bytes);
}

size_t PagePool::mapped_bytes() {
  const std::lock_guard lock(mutex_);
  size_t bytes = 0;
  for (const auto& mapping : mappings_) bytes += mapping.second.bytes;
  return bytes;
}

size_t PagePool::resident_bytes() {
  const std::lock_guard lock(mutex_);
  return resident_bytes_;
}

void PagePool::mark_resident(std::byte* address, const Run& run) {
  std::vector<bool>& is_resident = mappings_.at(run.mapping).is_resident;
  const size_t before = resident_bytes_;
  const size_t start = address - run.mapping;
  for (size_t page = start / kHugePage; page * kHugePage < start + run.bytes; ++page) {
    if (!is_resident[page]) resident_bytes_ += kHugePage;
    is_resident[page] = true;
  }
  if (resident_bytes_ > before) release_pages(peak_live_bytes_ / 16 * 17 + kSlackBytes);
}

void PagePool::release_pages(size_t most_resident) {
  // The shortest runs go first, since they suit the fewest requests.
  for (auto run = free_.lower_bound({kHugePage, nullptr});
       run != free_.end() && resident_bytes_ > most_resident; ++run) {
    std::byte* const mapping = runs_.at(run->second).mapping;
    std::vector<bool>& is_resident = mappings_.at(mapping).is_resident;
    const size_t start = run->second - mapping;
    // From the end, because a run is handed out from its start.
    for (size_t page = (start + run->first) / kHugePage;
         page-- > rounded_up(start, kHugePage) / kHugePage && resident_bytes_ > most_resident;) {
      if (!is_resident[page]) continue;
      madvise(mapping + page * kHugePage, kHugePage, MADV_DONTNEED);
      is_resident[page] = false;
      resident_bytes_ -= kHugePage;
    }
  }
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
  mappings_[address] = {length, std::vector<bool>(length / kHugePage)};
  runs_[address] = {length, address, true};
  free_.emplace(length, address);
  return true;
}

void PagePool::trim(size_t most_idle) {
  size_t idle = 0;
  std::erase_if(mappings_, [&](const auto& mapping) {
    std::byte* const address = mapping.first;
    const size_t length = mapping.second.bytes;
    if (!free_.contains({length, address})) return false;
    if (length <= most_idle - idle) {
      idle += length;
      return false;
    }
    free_.erase({length, address});
    runs_.erase(address);
    resident_bytes_ -= std::ranges::count(mapping.second.is_resident, true) * kHugePage;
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
