#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "shardwise/parallel/group.h"

namespace shardwise::detail {

/// While it lives, `observe` is shown each tensor that this thread passes to a call which takes it
/// to be the same on all ranks of a group. `verify` uses it to find ranks with different batches.
class ReplicatedInputObserver {
 public:
  using Observe = std::function<void(const at::Tensor&, const Group&)>;

  explicit ReplicatedInputObserver(Observe observe);
  ReplicatedInputObserver(const ReplicatedInputObserver&) = delete;
  ReplicatedInputObserver& operator=(const ReplicatedInputObserver&) = delete;
  ~ReplicatedInputObserver();

 private:
  Observe observe_;
  const Observe* outer_;
};

/// Says that `x` must be the same on all ranks of `group`.
void note_replicated(const at::Tensor& x, const Group& group);

}  // namespace shardwise::detail
