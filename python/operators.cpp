// What the Python package calls. These are LibTorch operators, so the library does not depend on
// Python's version, or on the pybind11 that torch was built with.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "parallel/backend/backend.h"
#include "transport/liveness/interrupt.h"

namespace shardwise::detail {
namespace {

using WeakBackend = c10::weak_intrusive_ptr<c10d::Backend>;

struct KnownBackends {
  /// Never destroyed, since Python may use it until the process ends.
  static KnownBackends& instance() {
    static auto* const known = new KnownBackends;
    return *known;
  }

  std::mutex mutex;
  std::vector<WeakBackend> backends;
};

torch::jit::Stack call_python(const char* name) {
  torch::jit::Stack stack;
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack;
}

bool is_handling_exception() { return call_python("shardwise::is_handling_exception")[0].toBool(); }

/// Calls an empty Python function. If Ctrl-C has ended a wait, Python then raises its
/// KeyboardInterrupt, in place of the wait's error.
void run_signal_handlers() { call_python("shardwise::run_signal_handlers"); }

/// Gives `group` a CPU backend. `world_ranks` is empty for the world.
void attach_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group, int64_t timeout_ms,
                    const std::vector<int64_t>& world_ranks) {
  const auto backend = make_backend({.store = group->getStore(),
                                     .rank = group->getRank(),
                                     .size = group->getSize(),
                                     .timeout = std::chrono::milliseconds(timeout_ms),
                                     .world_ranks = {world_ranks.begin(), world_ranks.end()},
                                     .on_error = run_signal_handlers,
                                     .is_handling_exception = is_handling_exception});
  group->setBackend(c10::kCPU, c10d::ProcessGroup::BackendType::CUSTOM, backend);
  KnownBackends& known = KnownBackends::instance();
  const std::lock_guard lock(known.mutex);
  std::erase_if(known.backends, [](const WeakBackend& one) { return one.expired(); });
  known.backends.emplace_back(backend);
}

void finish_calls(bool has_failed) {
  KnownBackends& known = KnownBackends::instance();
  std::unique_lock lock(known.mutex);
  const std::vector<WeakBackend> backends = known.backends;
  lock.unlock();
  for (const WeakBackend& one : backends) {
    if (const auto backend = one.lock(); backend && has_failed) abandon_pending_calls(*backend);
  }
  for (const WeakBackend& one : backends) {
    if (const auto backend = one.lock()) backend->waitForPendingWorks();
  }
}

}  // namespace

TORCH_LIBRARY(shardwise, library) {
  library.def("attach_backend", attach_backend);
  library.def("finish_calls", finish_calls);
  library.def("watch_interrupts", watch_interrupts);
  library.def("is_handling_exception() -> bool");
  library.def("run_signal_handlers() -> ()");
}

}  // namespace shardwise::detail
