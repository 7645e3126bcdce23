#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>

namespace shardwise::detail {

/// Hands out runs of pages from large mappings, and keeps those that come back. A request takes
/// the shortest free run that fits, and neighbouring free runs merge. Safe from any thread.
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
  /// False if `address` is not from here.
  bool deallocate(void* address);
  /// Mappings that are wholly free go back to the system, until at most this much of them is left.
  void set_most_idle(size_t bytes);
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
