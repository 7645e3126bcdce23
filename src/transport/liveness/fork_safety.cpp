#include "transport/liveness/fork_safety.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <list>
#include <mutex>
#include <vector>

namespace shardwise::detail {
namespace {

using DescriptorFilter = std::function<bool(int)>;

std::vector<int> open_descriptors(const DescriptorFilter& is_wanted) {
  std::vector<int> found;
  std::error_code error;
  for (std::filesystem::directory_iterator file("/proc/self/fd", error), end; !error && file != end;
       file.increment(error)) {
    const int descriptor = std::stoi(file->path().filename());
    if (is_wanted(descriptor)) found.push_back(descriptor);
  }
  return found;
}

/// The descriptors are chosen in the parent, because a child of a process with threads may call
/// little more than `close` safely.
struct PrivateDescriptors {
  /// Never destroyed: a fork may come during the destruction of static objects.
  static PrivateDescriptors& instance() {
    static auto* const descriptors = [] {
      pthread_atfork([] { instance().before_fork(); }, [] { instance().mutex.unlock(); },
                     [] { instance().in_child(); });
      return new PrivateDescriptors;
    }();
    return *descriptors;
  }

  void before_fork() {
    mutex.lock();
    chosen.clear();
    if (std::ranges::none_of(filters, [](const auto& filter) { return bool(filter); })) return;
    chosen = open_descriptors([&](int descriptor) {
      return std::ranges::any_of(filters,
                                 [&](const auto& filter) { return filter && filter(descriptor); });
    });
  }

  void in_child() {
    for (const int descriptor : chosen) close(descriptor);
    // The child may reuse the numbers, and then fork a child of its own.
    for (DescriptorFilter& filter : filters) filter = nullptr;
    mutex.unlock();
  }

  std::mutex mutex;
  std::list<DescriptorFilter> filters;
  std::vector<int> chosen;
};

}  // namespace

std::atomic<uint32_t> OwningProcess::fork_depth_ = 0;

OwningProcess::OwningProcess() : depth_(fork_depth_) {
  static std::once_flag registered;
  std::call_once(registered, [] { pthread_atfork(nullptr, nullptr, [] { ++fork_depth_; }); });
}

std::shared_ptr<void> close_in_children(std::function<bool(int)> is_ours) {
  for (const int descriptor : open_descriptors(is_ours)) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  PrivateDescriptors& all = PrivateDescriptors::instance();
  const std::lock_guard lock(all.mutex);
  const auto position = all.filters.insert(all.filters.end(), std::move(is_ours));
  return {nullptr, [&all, position](void*) {
            const std::lock_guard lock(all.mutex);
            all.filters.erase(position);
          }};
}

}  // namespace shardwise::detail
