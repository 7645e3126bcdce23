#pragma once

#include "layers/model/model_tensors.h"
#include "training/pipeline/stage.h"

// The mistakes that a step would otherwise turn into a hang, or into a wrong result.
namespace shardwise::detail {

void check_batches(const std::vector<MicroBatch>& batches);
/// `outputs` are the last layer's.
void check_loss(const std::vector<at::Tensor>& outputs, int micro_batch);

/// Throws `MismatchError` unless all stages are about to run the same step. `count` is the step's,
/// or 0 for a forward pass. Returns the first stage's `key`.
uint64_t agree_on_pipeline_step(const Stage& stage, const std::vector<ModelTensor>& tensors,
                                const std::vector<MicroBatch>& batches, int64_t count,
                                uint64_t key);

/// Notices layers that use tensors in a way that only works on one stage.
class TensorWatch {
 public:
  /// Throws if a tensor has been added to the model since it was divided.
  TensorWatch(const std::vector<ModelTensor>& tensors, const Stage& stage);
  /// Call it after the step.
  void check() const;

 private:
  const std::vector<ModelTensor>& tensors_;
  std::vector<int64_t> versions_;
};

}  // namespace shardwise::detail
