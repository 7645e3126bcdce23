#include "parallel/collectives/replicated_inputs.h"

namespace shardwise::detail {
namespace {

thread_local const ReplicatedInputObserver::Observe* current_observer = nullptr;

}  // namespace

ReplicatedInputObserver::ReplicatedInputObserver(Observe observe)
    : observe_(std::move(observe)), outer_(std::exchange(current_observer, &observe_)) {}

ReplicatedInputObserver::~ReplicatedInputObserver() { current_observer = outer_; }

void note_replicated(const at::Tensor& x, const Group& group) {
  if (current_observer != nullptr && group.size() > 1) (*current_observer)(x, group);
}

}  // namespace shardwise::detail
