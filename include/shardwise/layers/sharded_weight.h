#pragma once

#include <torch/nn/module.h>
#include <torch/serialize/archive.h>

#include <memory>
#include <string>

#include "shardwise/layers/placement.h"

namespace shardwise::detail {

class DataShard;

/// What a Linear or an Embedding knows about its weight besides the values: how it is split, and
/// whether it still has to be filled. The tensors themselves stay public members of the layer, so
/// these calls take them as arguments. An undefined `bias` is skipped.
class ShardedWeight {
 public:
  explicit ShardedWeight(Split split) : split_(std::move(split)) {}

  const Split& split() const { return split_; }
  const Group& group() const { return split_.group; }

  /// Whether `fully_shard` has also split the rows over `data`.
  bool is_split_over_data() const { return data_shard_ != nullptr; }
  /// The calls for that split. Null if there is none, and while the rows are gathered.
  std::shared_ptr<DataShard> data_shard() const {
    return gathered_.expired() ? data_shard_ : nullptr;
  }
  /// `split`, and then the one over `data` if there is one.
  Placement placement() const;

  /// This rank's shard of a new `[rows, columns]` weight, without values.
  at::Tensor new_shard(int64_t rows, int64_t columns);
  /// Adopts `split`, and replaces the whole `weight` and `bias` by this rank's shards, in
  /// place. Throws `ConfigError`, and changes nothing, if the weight is in `SharedWeights`
  /// over that group.
  void shard(Split split, const at::Tensor& weight, const at::Tensor& bias = {});

  /// Adopts `shard`, and replaces `weight` and `scales` by this rank's rows of the first data
  /// rank's, in place. With `is_cut`, a tied layer has already done that. All data ranks call it.
  void shard_over_data(std::shared_ptr<DataShard> shard, const at::Tensor& weight,
                       const at::Tensor& scales, bool is_cut);
  /// Makes `weight` and `scales` whole over `data`, in place and frozen, while the result or a copy
  /// of it lives. `tied` is the result for a layer with the same weight, or null.
  std::shared_ptr<void> hold_gathered(const at::Tensor& weight, const at::Tensor& scales,
                                      std::shared_ptr<void> tied);
  /// `weight`, whole over `data`. It is differentiable.
  at::Tensor gathered(const at::Tensor& weight) const;

  /// If a `SkipInit` is active, marks the tensors as unfilled and returns true.
  bool skip_init(const at::Tensor& weight, const at::Tensor& bias = {});
  bool is_filled(const at::Tensor& weight, const at::Tensor& bias = {}) const;
  /// Throws `InvalidArgument` unless they are filled. After it has passed once, it reads no value.
  void require_filled(const at::Tensor& weight, const at::Tensor& bias = {});

  /// Replaces `weight` by int8 codes, in place, and returns the scales of its rows. If it is
  /// unfilled, the scales carry that mark from now on. All ranks of the group call it.
  at::Tensor quantize(const at::Tensor& weight) const;
  /// The splits of `weight` and, if they are defined, of the tensors with a value for each row.
  std::map<std::string, Placement> placements(const at::Tensor& bias,
                                              const at::Tensor& scales) const;

  /// For `torch::save`, which sees only this rank's shards: records which shards those are.
  void write_shard_id(torch::serialize::OutputArchive& archive) const;
  /// For `torch::load`: throws `CheckpointError` unless the archive holds the same shards, in the
  /// shapes that `layer` has. `label` names the layer in the error.
  void check_archive(torch::serialize::InputArchive& archive, const torch::nn::Module& layer,
                     const std::string& label) const;

 private:
  Split split_;
  std::shared_ptr<DataShard> data_shard_;
  std::weak_ptr<void> gathered_;
  bool maybe_unfilled_ = false;
};

/// Throws `ConfigError` if the layer `label` has `scales`, since `action` needs a float weight.
void refuse_if_quantized(const at::Tensor& scales, const std::string& label,
                         const std::string& action);

}  // namespace shardwise::detail
