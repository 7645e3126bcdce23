#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>

namespace shardwise::detail {

/// A thread-safe caching allocator of runs of contiguous pages, cut from large `mmap` regions.
/// Allocation is best fit. Freed runs are kept for reuse, and adjacent ones are merged.
class PagePool {
 public:
  /// Every run starts at a multiple of this.
  static constexpr size_t kPage = 4096;

  explicit PagePool(size_t most_idle) : most_idle_(most_idle) {}
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;
  ~PagePool();

  /// Null if the system has no memory.
  void* allocate(size_t bytes);
  /// Returns false if this pool did not allocate `address`.
  bool deallocate(void* address);
  /// Limits the total size of the completely free mappings. The excess is unmapped.
  void set_max_idle_bytes(size_t bytes);
  size_t mapped_bytes();

 private:
  struct Run {
    size_t bytes;
    std::byte* mapping;
    bool is_free;
  };
  using Runs = std::map<std::byte*, Run>;

  bool grow(size_t bytes);
  void trim(size_t most_idle);
  /// Merges the run with the next one, if both are free and in one mapping.
  void merge_with_next(Runs::iterator run);

  std::mutex mutex_;
  size_t most_idle_;
  std::map<std::byte*, size_t> mappings_;
  Runs runs_;
  std::set<std::pair<size_t, std::byte*>> free_;
};

}  // namespace shardwise::detail
