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
  /// Give every rank the whole output, not its own part.
  TORCH_ARG(bool, gather_output) = false;
  /// The outputs are this many equal pieces that are never cut, such as key/value heads.
  TORCH_ARG(std::optional<int64_t>, pieces) = std::nullopt;
  /// The weight is fused from parts in these proportions, each cut into the same pieces.
  TORCH_ARG(std::vector<int64_t>, segments) = {};
  /// The input arrives split along this dimension, and is gathered first.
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
  /// The input is this rank's part, as a column layer leaves it. If false, it is whole.
  TORCH_ARG(bool, input_is_parallel) = true;
  /// The inputs are this many equal pieces that are never cut. Give the column layer's number.
  TORCH_ARG(std::optional<int64_t>, pieces) = std::nullopt;
  /// The output leaves split evenly along this dimension.
  TORCH_ARG(std::optional<int64_t>, sequence_dim) = std::nullopt;
};

namespace detail {

/// How a linear layer is split. A dense one is a column layer in a group of one.
struct LinearSpec {
  int64_t in_features;
  int64_t out_features;
  bool has_bias;
  std::string label;      // its kind and sizes
  int64_t piece_size;     // along the split dimension, over all segments
  ShardedWeight sharded;  // split along dim 0 for a column layer, and dim 1 for a row layer
  bool has_whole_io;      // a column layer's output, or a row layer's input, is not split
  std::optional<int64_t> sequence_dim;

  LinearSpec(const ColumnParallelLinearOptions& options, const Group& group);
  LinearSpec(const RowParallelLinearOptions& options, const Group& group);
  bool is_column() const { return sharded.split().dim == 0; }
};

}  // namespace detail

/// What the drop-in, column and row layers all are: a local weight and bias, and how they are
/// split.
class LinearBase : public Sharded, public detail::Labelled {
 public:
  /// This rank's part of the `[out, in]` weight.
  at::Tensor weight;
  /// This rank's part of a column layer's bias, or all of a row layer's. Undefined without one.
  at::Tensor bias;

  /// Draws the values that `torch::nn::Linear` would, and keeps this rank's.
  void reset_parameters();
  /// `vocab_parallel_cross_entropy` of a column or dense layer's output, made a few hundred rows at
  /// a time, so that the logits never exist all at once. `target` has one class for each row of the
  /// whole input, which is kept for backward. Unless `reduction` is none, it makes the gradients as
  /// it goes, so call it under `NoGradGuard` if no backward pass will follow.
  ///
  ///     auto loss = head->cross_entropy(hidden, targets);
  at::Tensor cross_entropy(const at::Tensor& input, const at::Tensor& target,
                           const torch::nn::functional::CrossEntropyFuncOptions& options = {});
  /// False for a layer that was built under `SkipInit` and has no values yet.
  bool is_filled() const;
  /// The group that splits the layer.
  const Group& group() const { return spec_.sharded.group(); }
  /// Each rank's length along the split dimension.
  const Partition& partition() const { return spec_.sharded.split().partition; }
  /// How many of the pieces this rank holds; it may be none.
  int64_t local_pieces() const;
  /// The splits of `weight` and `bias`.
  std::map<std::string, Placement> placements() const override;

 protected:
  explicit LinearBase(detail::LinearSpec spec) : spec_(std::move(spec)) {
    label() = {spec_.label, group()};
  }
  /// Makes the parameters in `module`, which is this layer.
  void build(torch::nn::Module& module);
  /// Takes `other`'s state, but keeps a tied `weight` the same tensor.
  void assign(const LinearBase& other);
  void tie(const Embedding& embedding);
  /// Cuts a dense layer down to `spec`.
  void reshape(detail::LinearSpec spec);
  at::Tensor compute(const at::Tensor& input);
  void print(std::ostream& stream) const;
  void note_part(torch::serialize::OutputArchive& archive) const;
  void check_part(torch::serialize::InputArchive& archive, const torch::nn::Module& module) const;

 private:
  at::Tensor compute_column(const at::Tensor& input) const;
  at::Tensor compute_row(const at::Tensor& input) const;
  void check_input(const at::Tensor& input);

  detail::LinearSpec spec_;
  std::optional<std::weak_ptr<EmbeddingImpl>> tied_to_;
};

/// `LinearBase` as a `torch::nn` module. Each form declares its own `forward`, or `Sequential::at`
/// would not compile for it.
template <typename Derived>
class LinearModule : public torch::nn::Cloneable<Derived>, public LinearBase {
 public:
  /// A parent's `clone()` assigns to the children that its `reset()` made and tied.
  LinearModule& operator=(const LinearModule& other) {
    if (this == &other) return *this;
    torch::nn::Cloneable<Derived>::operator=(other);
    assign(other);
    this->parameters_["weight"] = weight;
    return *this;
  }
  ~LinearModule() override = default;

  /// Registers a new `weight` and `bias`, and draws them unless a `SkipInit` lives.
  void reset() override { build(*this); }
  /// Prints the whole layer's sizes, the group, the partition and how the ends are split.
  void pretty_print(std::ostream& stream) const override { print(stream); }
  /// `torch::save` writes this rank's shards, and notes which they are.
  void save(torch::serialize::OutputArchive& archive) const override {
    torch::nn::Module::save(archive);
    note_part(archive);
  }
  /// `torch::load` takes only the same shards, and otherwise throws `CheckpointError`.
  void load(torch::serialize::InputArchive& archive) override {
    check_part(archive, *this);
    torch::nn::Module::load(archive);
  }
  /// Makes `weight` the embedding's own tensor, which must be split alike. For clones to be tied
  /// too, make the two children of one module, and call this in its `reset()`.
  void tie_weight(const Embedding& embedding) {
    tie(embedding);
    this->parameters_["weight"] = weight;
  }

 private:
  friend Derived;
  LinearModule(const LinearModule&) = default;
  explicit LinearModule(detail::LinearSpec spec) : LinearBase(std::move(spec)) { build(*this); }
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

  /// Becomes that column layer in place, keeping its values. Call it before the first use.
  void split(const ColumnParallelLinearOptions& as, const Group& group) { reshape({as, group}); }
  /// The same, for a row layer.
  void split(const RowParallelLinearOptions& as, const Group& group) { reshape({as, group}); }
  /// As `torch::nn::Linear`'s, or as that of the layer that it has become.
  at::Tensor forward(const at::Tensor& input) { return compute(input); }

  /// What the layer was made with.
  torch::nn::LinearOptions options;
};
/// The holder of a `LinearImpl`: a drop-in for `torch::nn::Linear` that a plan can split.
TORCH_MODULE(Linear);

/// A linear layer whose outputs are split: each rank computes its own part of them from the whole
/// input. Its initial values are the slices of `torch::nn::Linear`'s under the same seed.
///
///     sw::ColumnParallelLinear up(width, 4 * width, groups.tensor());
///     auto part = up(x);  // [..., this rank's part of 4 * width]
class ColumnParallelLinearImpl : public LinearModule<ColumnParallelLinearImpl> {
 public:
  /// With the default options. The sizes are the whole layer's.
  ColumnParallelLinearImpl(int64_t in_features, int64_t out_features, const Group& group)
      : ColumnParallelLinearImpl({in_features, out_features}, group) {}
  /// Makes this rank's part, without communicating. Throws `ConfigError` if the options do not fit.
  ColumnParallelLinearImpl(const ColumnParallelLinearOptions& options, const Group& group)
      : LinearModule({options, group}), options(options) {}

  /// `[..., in]` to `[..., this rank's part of out]`, unless the options say otherwise.
  at::Tensor forward(const at::Tensor& input) { return compute(input); }

  /// What the layer was made with.
  ColumnParallelLinearOptions options;
};
/// The holder of a `ColumnParallelLinearImpl`, whose outputs are split.
TORCH_MODULE(ColumnParallelLinear);

/// A linear layer whose inputs are split: the ranks' partial products are summed, and the bias is
/// added once. Its initial values are the slices of `torch::nn::Linear`'s under the same seed.
///
///     sw::RowParallelLinear down(4 * width, width, groups.tensor());
///     auto y = down(torch::gelu(up(x)));  // [..., width], the same on every rank
class RowParallelLinearImpl : public LinearModule<RowParallelLinearImpl> {
 public:
  /// With the default options. The sizes are the whole layer's.
  RowParallelLinearImpl(int64_t in_features, int64_t out_features, const Group& group)
      : RowParallelLinearImpl({in_features, out_features}, group) {}
  /// Makes this rank's part, without communicating. Throws `ConfigError` if the options do not fit.
  RowParallelLinearImpl(const RowParallelLinearOptions& options, const Group& group)
      : LinearModule({options, group}), options(options) {}

  /// `[..., this rank's part of in]` to `[..., out]`, unless the options say otherwise.
  at::Tensor forward(const at::Tensor& input) { return compute(input); }

  /// What the layer was made with.
  RowParallelLinearOptions options;

 private:
  using LinearBase::cross_entropy;  // only a column layer's outputs are classes
};
/// The holder of a `RowParallelLinearImpl`, whose inputs are split.
TORCH_MODULE(RowParallelLinear);

}  // namespace shardwise
