#pragma once

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/options/linear.h>
#include <torch/nn/options/loss.h>
#include <torch/nn/pimpl.h>

#include <optional>
#include <ostream>
#include <vector>

#include "shardwise/layers/embedding.h"
#include "shardwise/layers/label.h"
#include "shardwise/layers/placement.h"
#include "shardwise/layers/sharded_weight.h"

namespace shardwise {

/// Options for `ColumnParallelLinear`. The sizes are the whole layer's.
struct ColumnParallelLinearOptions {
  /// By default the layer has a bias, takes a whole input, and leaves its output split.
  ColumnParallelLinearOptions(int64_t in_features, int64_t out_features)
      : in_features_(in_features), out_features_(out_features) {}

  /// The input's width.
  TORCH_ARG(int64_t, in_features);
  /// The output's width, which is split.
  TORCH_ARG(int64_t, out_features);
  /// Whether the layer adds a bias.
  TORCH_ARG(bool, bias) = true;
  /// All-gather the output, so that every rank gets all of it and not only its shard.
  TORCH_ARG(bool, gather_output) = false;
  /// The outputs form this many equal pieces, such as key/value heads. No piece is divided between
  /// ranks, so each rank gets a whole number of them.
  TORCH_ARG(std::optional<int64_t>, pieces) = std::nullopt;
  /// The weight is fused from parts in these proportions, such as q, k and v. Each part is split
  /// separately, into the same number of pieces.
  TORCH_ARG(std::vector<int64_t>, segments) = {};
  /// In place of `pieces`: a number of pieces for each of the `segments`, such as the query heads,
  /// and then the width of the keys and of the values. Each segment's pieces are dealt out evenly.
  TORCH_ARG(std::vector<int64_t>, segment_pieces) = {};
  /// Sequence parallelism: the input is split along this dimension, and is all-gathered first.
  TORCH_ARG(std::optional<int64_t>, sequence_dim) = std::nullopt;
};

/// Options for `RowParallelLinear`. The sizes are the whole layer's.
struct RowParallelLinearOptions {
  /// By default the layer has a bias, takes a split input, and gives a whole output.
  RowParallelLinearOptions(int64_t in_features, int64_t out_features)
      : in_features_(in_features), out_features_(out_features) {}

  /// The input's width, which is split.
  TORCH_ARG(int64_t, in_features);
  /// The output's width.
  TORCH_ARG(int64_t, out_features);
  /// Whether the layer adds a bias.
  TORCH_ARG(bool, bias) = true;
  /// The input is this rank's shard, such as a column layer's output. If false, it is whole.
  TORCH_ARG(bool, input_is_parallel) = true;
  /// The inputs form this many equal pieces, none of which is divided between ranks. Use the same
  /// number as in the column layer before it.
  TORCH_ARG(std::optional<int64_t>, pieces) = std::nullopt;
  /// Sequence parallelism: the output is reduce-scattered along this dimension, into even shards.
  TORCH_ARG(std::optional<int64_t>, sequence_dim) = std::nullopt;
};

/// One of a layer's LoRA adapters. It adds `scale() * B A x` to the output.
struct LoraBlock {
  /// The segment of a fused layer that it serves. Unset, it serves the whole layer.
  std::optional<int64_t> segment;
  /// A is this many rows of `lora_a`, after those of the earlier blocks. B is this many columns of
  /// `lora_b`, from the first.
  int64_t rank;
  /// The scale times the rank.
  double alpha;
  /// Where B starts in this rank's rows of `lora_b`.
  int64_t first_row = 0;
  /// How many of those rows it has.
  int64_t rows = 0;

  /// The factor of its output.
  double scale() const { return alpha / static_cast<double>(rank); }
};

namespace detail {

struct LinearOperands;

/// How a linear layer is split. A dense one is a column layer in a group of one.
struct LinearSpec {
  int64_t in_features;
  int64_t out_features;
  bool has_bias;
  std::string label;      // its kind and sizes
  int64_t piece_size;     // over all segments or, with `segment_pieces`, of the first
  ShardedWeight sharded;  // split along dim 0 for a column layer, and dim 1 for a row layer
  bool has_whole_io;      // a column layer's output, or a row layer's input, is not split
  std::optional<int64_t> sequence_dim;

  LinearSpec(const ColumnParallelLinearOptions& options, const Group& group);
  LinearSpec(const RowParallelLinearOptions& options, const Group& group);
  bool is_column() const { return sharded.split().dim == 0; }
};

}  // namespace detail

/// The base of the dense, column and row layers: a local weight and bias, and how they are split.
class LinearBase : public Sharded, public detail::Labelled {
 public:
  /// This rank's shard of the `[out, in]` weight.
  at::Tensor weight;
  /// This rank's shard of a column layer's bias, or all of a row layer's. Undefined if
  /// there is none.
  at::Tensor bias;
  /// After `quantize`, the float32 scale of each row of `weight`, which is then int8. Otherwise
  /// undefined.
  at::Tensor weight_scale;
  /// After `add_lora`, the adapters' A as `[sum of their ranks, in]`, which a row layer splits.
  /// Otherwise undefined.
  at::Tensor lora_a;
  /// Their B as `[out, the greatest rank]`, which a column layer splits.
  at::Tensor lora_b;

  /// Draws the values that `torch::nn::Linear` would, and keeps this rank's shards.
  void reset_parameters();
  /// Fuses a column or dense layer with `vocab_parallel_cross_entropy`. It computes the logits a
  /// few hundred rows at a time, so they never all exist at once. `target` has one class index for
  /// each row of the whole input, and the whole input is saved for backward. Unless `reduction` is
  /// none, the forward pass also computes the gradients, so call it under `NoGradGuard` if no
  /// backward pass will follow.
  ///
  ///     auto loss = head->cross_entropy(hidden, targets);
  at::Tensor cross_entropy(const at::Tensor& input, const at::Tensor& target,
                           const torch::nn::functional::CrossEntropyFuncOptions& options = {});
  /// `weight` with the rows that `fully_shard` has given to other data ranks. All of those call it,
  /// and it is differentiable. Without that split, it is `weight` itself.
  at::Tensor gathered_weight() const { return spec_.sharded.gathered(weight); }
  /// The adapters in `lora_a` and `lora_b`, in the order of their segments.
  const std::vector<LoraBlock>& lora_blocks() const { return lora_blocks_; }
  /// False for a layer that was built under `SkipInit` and has no values yet.
  bool is_filled() const;
  /// The group that splits the layer.
  const Group& group() const { return spec_.sharded.group(); }
  /// Each rank's length along the split dimension.
  const Partition& partition() const { return spec_.sharded.split().partition; }
  /// How many of the pieces this rank holds; it may be none. With `segment_pieces`, it counts those
  /// of the first segment.
  int64_t local_pieces() const;
  /// The splits of the tensors above.
  std::map<std::string, Placement> placements() const override;
  /// For the library's own use.
  const detail::ShardedWeight& sharded_weight() const { return spec_.sharded; }
  /// The same.
  detail::ShardedWeight& sharded_weight() { return spec_.sharded; }
  /// For the library's own use. Programs call `sw::add_lora`, which checks the blocks.
  void add_lora(std::vector<LoraBlock> blocks, const std::string& path);
  /// For the library's own use. Programs call `sw::merge_lora`.
  void merge_lora();

 protected:
  explicit LinearBase(detail::LinearSpec spec) : spec_(std::move(spec)) {
    label() = {spec_.label, group()};
  }
  /// Makes the parameters in `module`, which is this layer.
  void build(torch::nn::Module& module);
  /// Copies `other`'s state. A tied `weight` is assigned in place, so that it stays tied.
  void assign(const LinearBase& other);
  void tie(const Embedding& embedding);
  /// Shards a dense layer in place, as `spec` says.
  void reshape(detail::LinearSpec spec);
  /// Whether the stock `to(dtype)` would cast a tensor that must keep its precision.
  bool casts_in_part() const { return weight_scale.defined() || lora_a.defined(); }
  void cast(at::ScalarType dtype, bool non_blocking);
  at::Tensor compute(const at::Tensor& input);
  void print(std::ostream& stream) const;
  void note_part(torch::serialize::OutputArchive& archive) const;
  void check_part(torch::serialize::InputArchive& archive, const torch::nn::Module& module) const;

 private:
  /// Makes the module's parameters agree with `lora_a` and `lora_b`.
  virtual void register_lora() = 0;
  void add_lora_to_weight();
  detail::LinearOperands operands() const;
  at::Tensor multiply(const at::Tensor& input) const;
  void check_input(const at::Tensor& input);
  bool tie_came_apart() const;

  detail::LinearSpec spec_;
  std::vector<LoraBlock> lora_blocks_;
  std::optional<std::weak_ptr<EmbeddingImpl>> tied_to_;
  // In a clone: the table that the original was tied to.
  std::weak_ptr<EmbeddingImpl> original_table_;
  bool is_tied_clone_ = false;
};

/// `LinearBase` as a `torch::nn` module. Each derived class declares its own `forward`, because
/// `Sequential::at` does not compile with an inherited one.
template <typename Derived>
class LinearModule : public torch::nn::Cloneable<Derived>, public LinearBase {
 public:
  /// Keeps a tied `weight` tied. A parent's `clone()` first calls `reset()`, which makes and ties
  /// the children, and then assigns to them.
  LinearModule& operator=(const LinearModule& other) {
    if (this == &other) return *this;
    torch::nn::Cloneable<Derived>::operator=(other);
    assign(other);
    this->parameters_["weight"] = weight;
    return *this;
  }
  ~LinearModule() override = default;

  /// Registers a new `weight` and `bias`, and initializes them unless a `SkipInit` is active.
  void reset() override { build(*this); }
  /// Prints the whole layer's sizes, the group, the partition and how input and output are split.
  void pretty_print(std::ostream& stream) const override { print(stream); }
  using torch::nn::Module::to;
  /// As the stock call, except that an int8 weight and its scales stay as they are, and adapters
  /// stay at least float32.
  void to(torch::Dtype dtype, bool non_blocking = false) override {
    if (!casts_in_part()) return torch::nn::Module::to(dtype, non_blocking);
    cast(dtype, non_blocking);
  }
  /// The same, with a move to `device`.
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override {
    if (!casts_in_part()) return torch::nn::Module::to(device, dtype, non_blocking);
    to(device, non_blocking);
    to(dtype, non_blocking);
  }
  /// `torch::save` writes this rank's shards, and records which shards they are.
  void save(torch::serialize::OutputArchive& archive) const override {
    torch::nn::Module::save(archive);
    note_part(archive);
  }
  /// `torch::load` throws `CheckpointError` unless the archive holds this rank's shards.
  void load(torch::serialize::InputArchive& archive) override {
    check_part(archive, *this);
    torch::nn::Module::load(archive);
  }
  /// Ties `weight` to the embedding's, which must be split in the same way. For clones to be tied
  /// too, make both layers children of one module, and call this in its `reset()`.
  void tie_weight(const Embedding& embedding) {
    tie(embedding);
    this->parameters_["weight"] = weight;
  }

 private:
  friend Derived;
  LinearModule(const LinearModule&) = default;
  explicit LinearModule(detail::LinearSpec spec) : LinearBase(std::move(spec)) { build(*this); }

  void register_lora() override {
    for (const auto& [name, tensor] : {std::pair{"lora_a", lora_a}, {"lora_b", lora_b}}) {
      if (this->parameters_.contains(name)) this->parameters_.erase(name);
      if (tensor.defined()) this->parameters_.insert(name, tensor);
    }
  }
};

/// A drop-in for `torch::nn::Linear`, dense until `parallelize` makes it a column or row layer.
///
///     sw::Linear up(width, 4 * width);
class LinearImpl : public LinearModule<LinearImpl> {
 public:
  /// A dense layer with a bias.
  LinearImpl(int64_t in_features, int64_t out_features)
      : LinearImpl(torch::nn::LinearOptions(in_features, out_features)) {}
  /// A dense layer with the initial values of `torch::nn::Linear` under the same seed.
  explicit LinearImpl(const torch::nn::LinearOptions& options)
      : LinearModule({ColumnParallelLinearOptions(options.in_features(), options.out_features())
                          .bias(options.bias()),
                      Group()}),
        options(options) {}

  /// Turns this into a column layer in place, keeping its values. Call it before the first use.
  void split(const ColumnParallelLinearOptions& as, const Group& group) { reshape({as, group}); }
  /// The same, for a row layer.
  void split(const RowParallelLinearOptions& as, const Group& group) { reshape({as, group}); }
  /// Acts as `torch::nn::Linear` does or, after `split`, as the column or row layer does.
  at::Tensor forward(const at::Tensor& input) { return compute(input); }

  /// What the layer was made with.
  torch::nn::LinearOptions options;
};
/// The holder of a `LinearImpl`: a drop-in for `torch::nn::Linear` that a plan can split.
TORCH_MODULE(Linear);

/// A linear layer whose output features are split: each rank computes its shard of them from the
/// whole input. Under the same seed, its initial values are slices of `torch::nn::Linear`'s.
///
///     sw::ColumnParallelLinear up(width, 4 * width, groups.tensor());
///     auto part = up(x);  // [..., this rank's shard of 4 * width]
class ColumnParallelLinearImpl : public LinearModule<ColumnParallelLinearImpl> {
 public:
  /// With the default options. The sizes are the whole layer's.
  ColumnParallelLinearImpl(int64_t in_features, int64_t out_features, const Group& group)
      : ColumnParallelLinearImpl({in_features, out_features}, group) {}
  /// Makes this rank's shard without communicating. Throws `ConfigError` if the options do not fit.
  ColumnParallelLinearImpl(const ColumnParallelLinearOptions& options, const Group& group)
      : LinearModule({options, group}), options(options) {}

  /// `[..., in]` to `[..., this rank's shard of out]`, unless the options say otherwise.
  at::Tensor forward(const at::Tensor& input) { return compute(input); }

  /// What the layer was made with.
  ColumnParallelLinearOptions options;
};
/// The holder of a `ColumnParallelLinearImpl`, whose outputs are split.
TORCH_MODULE(ColumnParallelLinear);

/// A linear layer whose input features are split: the ranks' partial sums are all-reduced, and the
/// bias is added once. Under the same seed, its initial values are slices of `torch::nn::Linear`'s.
///
///     sw::RowParallelLinear down(4 * width, width, groups.tensor());
///     auto y = down(torch::gelu(up(x)));  // [..., width], the same on every rank
class RowParallelLinearImpl : public LinearModule<RowParallelLinearImpl> {
 public:
  /// With the default options. The sizes are the whole layer's.
  RowParallelLinearImpl(int64_t in_features, int64_t out_features, const Group& group)
      : RowParallelLinearImpl({in_features, out_features}, group) {}
  /// Makes this rank's shard without communicating. Throws `ConfigError` if the options do not fit.
  RowParallelLinearImpl(const RowParallelLinearOptions& options, const Group& group)
      : LinearModule({options, group}), options(options) {}

  /// `[..., this rank's shard of in]` to `[..., out]`, unless the options say otherwise.
  at::Tensor forward(const at::Tensor& input) { return compute(input); }

  /// What the layer was made with.
  RowParallelLinearOptions options;

 private:
  using LinearBase::cross_entropy;  // only a column layer's outputs are classes
};
/// The holder of a `RowParallelLinearImpl`, whose inputs are split.
TORCH_MODULE(RowParallelLinear);

}  // namespace shardwise
