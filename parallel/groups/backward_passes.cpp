// LibTorch tells nobody when a backward pass throws. But it then destroys the pass's final
// callbacks without calling them. So an observer of autograd nodes gives each pass such a callback.
// A pass that throws before its first node, in a hook on the loss, leaves a gap in the passes'
// numbers.

#include "parallel/groups/backward_passes.h"

#include <ATen/Functions.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/engine.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <thread>

namespace shardwise::detail {
namespace {

std::atomic<int64_t> failures = 0;
std::atomic<bool> latest_failed = false;
std::atomic<int64_t> settled = 0;
/// Whether this process holds several ranks, as threads. Its count then says nothing of any one.
std::atomic<bool> ranks_are_threads = false;

/// An outermost pass. Its final callback owns it.
struct Pass {
  Pass() = default;
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  ~Pass() {
    if (has_ended) return;
    for (const auto& listener : listeners) listener.second();
    ++failures;
    latest_failed = true;
  }

  std::atomic<bool> has_ended = false;
  std::vector<std::pair<std::function<void()>, std::function<void()>>> listeners;
};

class Passes {
 public:
  /// It is never destroyed, since the engine's threads outlive `main`.
  static Passes& instance() {
    static auto* const passes = new Passes;
    return *passes;
  }

  /// The outermost pass that this thread is in. `id` is the innermost one's number.
  std::shared_ptr<Pass> enter(int id) {
    thread_local std::weak_ptr<Pass> outermost;
    std::shared_ptr<Pass> pass = outermost.lock();
    const bool is_nested = pass && !pass->has_ended;
    const std::lock_guard lock(mutex);
    note_number(id, /*counts_gaps=*/!is_nested && !has_several_threads_);
    if (is_nested) return pass;
    std::erase_if(live_, [](const auto& entry) { return entry.second.expired(); });
    pass = live_[id].lock();  // another device's thread may have seen it first
    if (!pass) live_[id] = pass = begin();
    outermost = pass;
    return pass;
  }

  /// If several of the program's threads run passes, a gap may be one that is only slow to start.
  void note_thread(uint64_t forward_thread) {
    uint64_t first = 0;
    if (!first_thread_.compare_exchange_strong(first, forward_thread) && first != forward_thread)
      has_several_threads_ = true;
  }

  std::mutex mutex;
  std::atomic<int> newest = -1;

 private:
  static std::shared_ptr<Pass> begin() {
    auto pass = std::make_shared<Pass>();
    latest_failed = false;
    torch::autograd::Engine::get_default_engine().queue_callback([pass] {
      pass->has_ended = true;
      for (const auto& listener : pass->listeners) listener.first();
    });
    return pass;
  }

  void note_number(int id, bool counts_gaps) {
    constexpr size_t kMaxRemembered = 1024;
    // Another thread's pass may only have been slow to reach its first node.
    failures -= static_cast<int64_t>(unseen_.erase(id));
    for (int gap = newest + 1; counts_gaps && newest >= 0 && gap < id; ++gap) {
      ++failures;
      unseen_.insert(gap);
      if (unseen_.size() > kMaxRemembered) unseen_.erase(unseen_.begin());
    }
    newest = std::max(newest.load(), id);
  }

  std::map<int, std::weak_ptr<Pass>> live_;
  std::set<int> unseen_;
  std::atomic<uint64_t> first_thread_ = 0;
  std::atomic<bool> has_several_threads_ = false;
};

std::unique_ptr<at::ObserverContext> before_node(const at::RecordFunction& node) {
  thread_local int last_id = -1;
  const int id = torch::autograd::get_current_graph_task_id();
  if (id < 0 || std::exchange(last_id, id) == id) return nullptr;
  Passes::instance().note_thread(node.forwardThreadId());
  Passes::instance().enter(id);
  return nullptr;
}

}  // namespace

void watch_backward_passes(int rank) {
  static const std::pair first(std::this_thread::get_id(), rank);
  if (first.first != std::this_thread::get_id() && first.second != rank) ranks_are_threads = true;
  [[maybe_unused]] static const auto observer = at::addGlobalCallback(
      at::RecordFunctionCallback(before_node).scopes({at::RecordScope::BACKWARD_FUNCTION}));
}

int64_t failed_backward_passes() {
  return ranks_are_threads.load(std::memory_order_relaxed)
             ? 0
             : failures.load(std::memory_order_relaxed);
}

void settle_backward_passes(int64_t failed) { settled = std::max(settled.load(), failed); }

int64_t settled_backward_passes() { return settled; }

int64_t count_failed_backward_passes() {
  if (Passes::instance().newest >= 0 && torch::autograd::get_current_graph_task_id() < 0) {
    const c10::InferenceMode not_inference(false);
    at::zeros({}).requires_grad_().backward();
  }
  return failed_backward_passes();
}

bool latest_backward_pass_failed() { return latest_failed; }

void at_end_of_backward(std::function<void()> on_end, std::function<void()> on_throw) {
  const auto pass = Passes::instance().enter(torch::autograd::get_current_graph_task_id());
  const std::lock_guard lock(Passes::instance().mutex);
  pass->listeners.emplace_back(std::move(on_end), std::move(on_throw));
}

}  // namespace shardwise::detail
