#pragma once

#include <string>
#include <vector>

#include "layers/stage_marks.h"
#include "parallel/sharding/replicas.h"
#include "shardwise/layers/module_ref.h"
#include "shardwise/layers/placement.h"
#include "shardwise/parallel/process_group_manager.h"

namespace shardwise::detail {

/// One distinct parameter or buffer of a model.
struct ModelTensor {
  std::vector<std::string> names;  // several if it is tied
  at::Tensor tensor;
  Placement placement;  // checked, with dims from the front and without groups of one
  bool is_parameter;
  std::shared_ptr<const StageMark> stages = {};  // null unless the model is divided into stages
  /// Set by `replicated_over_data`: its layer has already averaged its gradient over `data`.
  bool is_fully_sharded = false;

  const std::string& name() const { return names.front(); }
  /// If false, `tensor` is empty, since only other stages hold it.
  bool is_here() const { return !stages || stages->is_here(); }
  std::vector<int64_t> whole_shape() const;
  Replicas replicas(const ProcessGroupManager& groups) const;
};

/// The whole of `local`, which is placed like `entry`. All ranks call it, and all get it.
at::Tensor whole_on_all_stages(const ModelTensor& entry, const at::Tensor& local,
                               const ProcessGroupManager& groups);

/// The model's parameters, then its buffers, in the stock order. Every whole-model call uses this.
/// Throws `ConfigError` if a placement names no tensor, does not fit it, or contradicts another.
std::vector<ModelTensor> model_tensors(ModuleRef model);

/// Only the parameters.
std::vector<ModelTensor> model_parameters(ModuleRef model);

/// Throws `ConfigError` if an `Embedding` in `model` has `max_norm` or `scale_grad_by_freq`. Their
/// effect depends on which ids a rank sees, and the replicas across `group` see different ones.
void reject_id_dependent_options(const torch::nn::Module& model, const Group& group);

/// A hash of the tensors' names, whole shapes and dtypes.
uint64_t model_fingerprint(const std::vector<ModelTensor>& tensors);

/// Throws `MismatchError` on all of `group` unless its ranks hold tensors of the same names, whole
/// shapes and dtypes.
void check_same_model(const std::vector<ModelTensor>& tensors, const Group& group);
/// The same, across the ranks that differ along `axes`.
void check_same_model(const std::vector<ModelTensor>& tensors, const std::vector<Group>& axes);

/// Gives all ranks the lowest rank's non-empty `finding`. It all-gathers along one axis at a time,
/// because connecting the world group of a large job is costly.
std::string first_nonempty(std::string finding, const ProcessGroupManager& groups);

/// `[world size, ...]`: every rank's `x`, which has one shape on all. It too goes axis by axis.
at::Tensor gather_from_all_ranks(const at::Tensor& x, const ProcessGroupManager& groups);

}  // namespace shardwise::detail
