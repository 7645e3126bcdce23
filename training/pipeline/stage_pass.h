#pragma once

#include "layers/weight_grad_queue.h"
#include "parallel/collectives/rng_state.h"
#include "training/pipeline/stage.h"
#include "training/subgraph.h"

namespace shardwise::detail {

/// What all micro-batches of one step draw their random numbers from.
struct StepRandomness {
  RngState generators;
  uint64_t key;
};

/// One micro-batch on one stage: its forward pass, and what its backward pass needs.
class StagePass {
 public:
  StagePass(int micro_batch, bool postpones_weights)
      : micro_batch_(micro_batch), queue_(std::make_shared<WeightGradQueue>(postpones_weights)) {}

  /// Runs the stage's layers on what the previous stage has sent. The outputs are outside the
  /// graph, but have its `requires_grad`.
  std::vector<at::Tensor> forward(const Stage& stage, std::vector<at::Tensor> inputs,
                                  const MicroBatch& batch, const StepRandomness& random);
  /// From the outputs' gradients to the inputs'. An undefined one is one that backward never
  /// reached.
  std::vector<at::Tensor> backward(const std::vector<at::Tensor>& output_grads);
  /// The weights' gradients that `backward` has put off.
  WeightGradQueue& weight_grads() { return *queue_; }

 private:
  int micro_batch_;
  std::shared_ptr<WeightGradQueue> queue_;
  std::vector<NodePointer> input_sinks_;  // null for an input that needs no gradient
  std::vector<Edge> output_edges_;        // not the outputs, whose values backward may not need
};

}  // namespace shardwise::detail
