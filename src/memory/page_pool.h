#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace shardwise::detail {

/// A thread-safe caching allocator of runs of contiguous pages, cut from large `mmap` regions.
/// Allocation is best fit. Freed runs are kept for reuse, and adjacent ones are merged.
///
/// A small run can pin a large mapping, so the pool also counts the huge pages that it has handed
/// out. If they exceed the most that was ever in use, it gives the free ones back.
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
  /// Limits the free memory that is kept.
  void set_max_idle_bytes(size_t bytes);
  size_t mapped_bytes();
  /// The memory that has been handed out and not given back, in whole huge pages.
  size_t resident_bytes();

  /// To be held during `fork`, or a child could inherit it from a thread that it does not have.
  std::mutex& mutex() { return mutex_; }

 private:
  struct Run {
    size_t bytes;
    std::byte* mapping;
    bool is_free;
  };
  using Runs = std::map<std::byte*, Run>;

  struct Mapping {
    size_t bytes;
    std::vector<bool> is_resident;  // for each huge page
  };

  bool grow(size_t bytes);
  void mark_resident(std::byte* address, const Run& run);
  /// Gives back huge pages of free runs, until `most_resident` bytes remain or none is free.
  void release_pages(size_t most_resident);
  void trim(size_t most_idle);
  /// Merges the run with the next one, if both are free and in one mapping.
  void merge_with_next(Runs::iterator run);

  std::mutex mutex_;
  size_t most_idle_;
  size_t live_bytes_ = 0;
  size_t peak_live_bytes_ = 0;
  size_t resident_bytes_ = 0;
  std::map<std::byte*, Mapping> mappings_;
  Runs runs_;
  std::set<std::pair<size_t, std::byte*>> free_;
};

}  // namespace shardwise::detail
