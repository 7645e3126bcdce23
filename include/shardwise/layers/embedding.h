#pragma once

#include <torch/nn/cloneable.h>
#include <torch/nn/options/embedding.h>
#include <torch/nn/pimpl.h>

#include <optional>

#include "shardwise/layers/label.h"
#include "shardwise/layers/placement.h"
#include "shardwise/layers/sharded_weight.h"

namespace shardwise {

class LinearBase;

/// An embedding table whose rows are split evenly over a group. Each rank looks up the ids whose
/// rows it holds, and the results are all-reduced. It takes every stock option. Under the same
/// seed, its shards are slices of the initial values that `torch::nn::Embedding` would have.
///
///     sw::VocabParallelEmbedding tokens(torch::nn::EmbeddingOptions(50257, 768), groups.tensor());
///     sw::Embedding dense(50257, 768);  // whole, until `parallelize` splits it
class EmbeddingImpl : public torch::nn::Cloneable<EmbeddingImpl>,
                      public Sharded,
                      public detail::Labelled {
 public:
  /// With `sequence_dim`, the output is reduce-scattered along that dimension, into even shards.
  explicit EmbeddingImpl(torch::nn::EmbeddingOptions options, const Group& group = {},
                         std::optional<int64_t> sequence_dim = std::nullopt);
  /// A whole table of `[rows, width]`, split over `group`, with the default options.
  EmbeddingImpl(int64_t rows, int64_t width, const Group& group = {})
      : EmbeddingImpl({rows, width}, group) {}
  EmbeddingImpl(const EmbeddingImpl&) = default;
  /// Assigns to `weight` in place, so that tied weights stay tied when a parent is cloned.
  EmbeddingImpl& operator=(const EmbeddingImpl& other);
  ~EmbeddingImpl() override = default;

  /// Registers a new `weight`: this rank's rows of the options' `_weight`, or else random values.
  void reset() override;
  /// Prints the whole table's sizes, the group and the partition.
  void pretty_print(std::ostream& stream) const override;
  /// `torch::save` writes this rank's rows, and records which rows they are.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// `torch::load` throws `CheckpointError` unless the archive holds this rank's rows.
  void load(torch::serialize::InputArchive& archive) override;
  using torch::nn::Module::to;
  /// As the stock call, except that a quantized table only changes the dtype of its output.
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  /// The same, with a move to `device`.
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  /// Draws the values that `torch::nn::Embedding` would, and keeps this rank's rows.
  void reset_parameters();
  /// Every rank of the group passes the same ids. One that is out of range is an error.
  at::Tensor forward(const at::Tensor& ids);

  /// Splits a whole table in place, before its first use. `parallelize` calls it.
  void split(const Group& group, std::optional<int64_t> sequence_dim = std::nullopt);
  /// `weight` with the rows that `fully_shard` has given to other data ranks. All of those call it,
  /// and it is differentiable. Without that split, it is `weight` itself.
  at::Tensor gathered_weight() const { return sharded_.gathered(weight); }
  /// False for a table that was built under `SkipInit` and has no values yet.
  bool is_filled() const;
  /// The group that splits the rows.
  const Group& group() const { return sharded_.group(); }
  /// Each rank's number of rows.
  const Partition& partition() const { return sharded_.split().partition; }
  /// The splits of `weight` and `weight_scale`.
  std::map<std::string, Placement> placements() const override {
    return sharded_.placements({}, weight_scale);
  }
  /// For the library's own use.
  const detail::ShardedWeight& sharded_weight() const { return sharded_; }
  /// The same.
  detail::ShardedWeight& sharded_weight() { return sharded_; }

  /// What the layer was made with; the sizes are the whole table's.
  torch::nn::EmbeddingOptions options;
  /// This rank's rows.
  at::Tensor weight;
  /// After `quantize`, the float32 scale of each row of `weight`, which is then int8. Otherwise
  /// undefined.
  at::Tensor weight_scale;

 private:
  friend class LinearBase;

  void check_ids(const at::Tensor& ids);
  at::Tensor look_up(const at::Tensor& local_ids);
  at::Tensor look_up_own(const at::Tensor& local_ids, int copies);
  int64_t first_row() const;
  std::optional<int64_t> local_padding_row() const;

  detail::ShardedWeight sharded_;
  std::optional<int64_t> sequence_dim_;
  at::ScalarType decoded_dtype_ = at::kFloat;  // of a quantized table's output
  bool was_assigned_ = false;  // as a parent's `clone()` does with the children that it keeps
};
/// A drop-in for `torch::nn::Embedding` that a plan can split.
TORCH_MODULE(Embedding);
/// Megatron-LM's name for an `Embedding` that is constructed with a group.
using VocabParallelEmbedding = Embedding;
/// The module behind `VocabParallelEmbedding`.
using VocabParallelEmbeddingImpl = EmbeddingImpl;

}  // namespace shardwise
