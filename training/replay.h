#pragma once

#include <array>

#include "layers/weight_grad_queue.h"
#include "parallel/collectives/rng_state.h"
#include "shardwise/layers/placement.h"
#include "shardwise/training/recompute.h"
#include "training/external_tensors.h"

namespace shardwise::detail {

/// The settings of this thread that decide what a forward pass computes.
class ThreadSettings {
 public:
  /// The present ones.
  ThreadSettings();
  /// Autocast's cache is turned off, since a cached cast would belong to another run's graph.
  ThreadSettings without_cast_cache() &&;
  void restore() const;

 private:
  std::array<std::pair<bool, at::ScalarType>, 2> autocast_;
  bool caches_casts_;
  Placement dropout_splits_;
  std::shared_ptr<WeightGradQueue> weight_grad_queue_ = WeightGradQueue::current();
};

/// A function that can be run again as it ran the first time.
class Replay {
 public:
  /// It is given the outputs of a run, and the autograd nodes that the run made.
  using Use = std::function<void(const std::vector<at::Tensor>&, const Subgraph&)>;

  Replay(TensorFunction function, std::vector<at::Tensor> inputs);

  void run_first(const Use& use);
  /// Leaves the RNG state, and the tensors that the function writes to, as it found them.
  void run_again(const Use& use) const;

 private:
  std::vector<at::Tensor> call() const;
  void check_inputs(const char* who) const;

  TensorFunction function_;
  std::vector<at::Tensor> inputs_;
  int64_t input_versions_;
  RngState rng_state_;
  ThreadSettings settings_ = ThreadSettings().without_cast_cache();
  ExternalTensors externals_;
};

}  // namespace shardwise::detail
