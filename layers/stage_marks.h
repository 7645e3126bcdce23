#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

// Which pipeline stages hold a tensor. The mark belongs to the tensor itself and not to its module,
// since a stage may hold stock modules. It survives `to()`, but is not part of a `clone()`.
namespace shardwise::detail {

struct StageMark {
  std::vector<int> holders;  // rising; several if the tensor is tied across stages
  int own_stage;
  int stages;
  std::vector<int64_t> shape;  // that this rank's shard had, or would have had

  bool is_here() const { return std::ranges::binary_search(holders, own_stage); }
};

/// Null for a tensor that no `Pipeline` of several stages has placed.
std::shared_ptr<const StageMark> stage_mark(const at::Tensor& x);
/// Whether it has been emptied, because only other stages hold it.
bool is_on_other_stages(const at::Tensor& x);

/// Marks `x`, and unless this stage holds it, replaces its values by none, in place.
void place_on_stages(const at::Tensor& x, StageMark mark);
/// Places a new tensor on the stages of `like`, if that has any.
void place_like(const at::Tensor& x, const at::Tensor& like);

/// Throws `InvalidArgument` if a layer with this weight cannot run on this stage.
void require_on_this_stage(const at::Tensor& weight);
/// Throws `ConfigError` if `x` has a mark, since `call` would change its shard's shape.
void refuse_if_placed(const at::Tensor& x, const std::string& call);

}  // namespace shardwise::detail
