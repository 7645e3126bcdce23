#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

// A forked child, such as a data loader's worker, inherits a rank's memory and descriptors but none
// of its threads. These keep the child from passing for the rank.
namespace shardwise::detail {

/// Remembers the process in which it was made.
class OwningProcess {
 public:
  OwningProcess();

  /// Whether the caller is a forked child of that process.
  bool is_inherited() const { return depth_ != fork_depth_.load(std::memory_order_relaxed); }

 private:
  static std::atomic<uint32_t> fork_depth_;
  uint32_t depth_;
};

/// Like `std::make_shared`, but a forked child never destroys the object. Its destructor would tell
/// the other ranks that this one has left, and would wait for threads that the child lacks.
template <typename T, typename... Arguments>
std::shared_ptr<T> make_process_owned(Arguments&&... arguments) {
  return {new T(std::forward<Arguments>(arguments)...), [owner = OwningProcess()](T* object) {
            if (!owner.is_inherited()) delete object;
          }};
}

/// While the result lives, a forked child starts without the descriptors for which `is_ours` holds.
/// Those that are open now are also closed on `exec`. Peers learn of a rank's death from its locks
/// and sockets being closed, which a child's copies would prevent.
std::shared_ptr<void> close_in_children(std::function<bool(int)> is_ours);

}  // namespace shardwise::detail
