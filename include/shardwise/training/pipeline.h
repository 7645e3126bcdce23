#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardwise/layers/module_ref.h"
#include "shardwise/layers/placement.h"
#include "shardwise/parallel/losses.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise {

/// This data rank's share of one micro-batch. Every stage is given the same one.
struct MicroBatch {
  /// Inputs, targets, masks and so on. They must not need gradients.
  std::vector<at::Tensor> tensors;
  /// Which part of the whole micro-batch that is. It is the `DropoutScope` of the layers.
  Placement placement = {};
};

/// A piece of the model that stays on one stage.
struct PipelineLayer {
  /// The paths of the modules, parameters and buffers that it uses, such as "blocks.0".
  std::vector<std::string> modules;
  /// Gets the previous layer's outputs; the first layer gets none. For `forward_backward`, the last
  /// layer returns one number: the sum of the losses of this data rank's share.
  std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>&, const MicroBatch&)> forward;
  /// Its time, in any unit. Stages are balanced by it, unless the layout has `pipeline_layers`.
  double cost = 1;
};

/// Runs a model as a sequence of layers, on the stages of `groups.pipeline()`. The loss and the
/// gradients are the same for any number of stages. An exception in a step ends the whole job.
///
///     sw::Pipeline pipeline(model, layers, groups);
///     auto loss = pipeline.forward_backward(micro_batches, sw::StepCount{tokens});
///     sw::sync_gradients(model, groups);
class Pipeline {
 public:
  /// Every rank builds the whole model, under `SkipInit` if it is large. This empties the tensors
  /// that only other stages use, and does not communicate. Call it after `parallelize` and
  /// `fully_shard`, and before you load the model or make its optimizer. The model must outlive it.
  ///
  /// A tensor that no layer names is an error. One that layers of several stages name is on each.
  Pipeline(ModuleRef model, std::vector<PipelineLayer> layers, const ProcessGroupManager& groups);

  /// Adds the gradients of the mean loss over `step.count` tokens or samples, and returns that mean
  /// on all ranks. The count is that of all micro-batches of all data ranks. Then call
  /// `sync_gradients`, clip and step, as without stages.
  at::Tensor forward_backward(const std::vector<MicroBatch>& batches, StepCount step) const;
  /// The last layer's outputs for each micro-batch, without gradients. Only the last stage gets
  /// them, and the others get an empty list.
  std::vector<std::vector<at::Tensor>> forward(const std::vector<MicroBatch>& batches) const;

  /// How many consecutive layers each stage runs.
  const std::vector<int64_t>& layers_by_stage() const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// What `Pipeline::layers_by_stage` would be for layers of these costs.
std::vector<int64_t> layers_by_stage(const std::vector<double>& costs,
                                     const ProcessGroupManager& groups);

}  // namespace shardwise
