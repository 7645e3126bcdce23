#pragma once

#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

#include <optional>
#include <ostream>
#include <vector>

#include "shardwise/layers/placement.h"

namespace shardwise {

/// Options for `ColumnParallelLinear`. The sizes are the whole layer's.
struct ColumnParallelLinearOptions {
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

/// What all split linear layers are: a local weight and bias, and how they are split.
class LinearBase : public Sharded {
 public:
  /// This rank's part of the `[out, in]` weight.
  at::Tensor weight;
  /// This rank's part of a column layer's bias, or all of a row layer's. Undefined without one.
  at::Tensor bias;

  /// Draws the values that `torch::nn::Linear` would, and keeps this rank's.
  void reset_parameters();
  /// The group that splits the layer.
  const Group& group() const { return form_.split.group; }
  /// Each rank's length along the split dimension.
  const Partition& partition() const { return form_.split.partition; }
  /// How many of the pieces this rank holds; it may be none.
  int64_t local_pieces() const;
  /// The splits of `weight` and `bias`.
  std::map<std::string, Placement> placements() const override;

 protected:
  struct Form {
    int64_t in_features;
    int64_t out_features;
    bool has_bias;
    std::string label;   // names the layer in errors
    int64_t piece_size;  // along the split dimension, over all segments
    Split split;         // of the weight: dim 0 for a column layer, 1 for a row layer
    bool whole_ends;     // a column layer's output, or a row layer's input, is not split
    std::optional<int64_t> sequence_dim;

    Form(const ColumnParallelLinearOptions& options, const Group& group);
    Form(const RowParallelLinearOptions& options, const Group& group);
  };

  explicit LinearBase(Form form) : form_(std::move(form)) {}
  /// Makes the parameters in `module`, which is this layer.
  void build(torch::nn::Module& module, Form form);
  at::Tensor compute(const at::Tensor& input) const;
  void print(std::ostream& stream) const;

 private:
  at::Tensor compute_column(const at::Tensor& input) const;
  at::Tensor compute_row(const at::Tensor& input) const;
  void check_input(const at::Tensor& input) const;
  bool is_column() const { return form_.split.dim == 0; }

  Form form_;
};

/// A linear layer whose outputs are split: each rank computes its own part of them from the whole
/// input. Its initial values are the slices of `torch::nn::Linear`'s under the same seed.
///
///     sw::ColumnParallelLinear up(width, 4 * width, groups.tensor());
///     auto part = up(x);  // [..., this rank's part of 4 * width]
class ColumnParallelLinearImpl : public torch::nn::Cloneable<ColumnParallelLinearImpl>,
                                 public LinearBase {
 public:
  ColumnParallelLinearImpl(int64_t in_features, int64_t out_features, const Group& group)
      : ColumnParallelLinearImpl({in_features, out_features}, group) {}
  ColumnParallelLinearImpl(ColumnParallelLinearOptions options, const Group& group);

  void reset() override { build(*this, {options, group()}); }
  void pretty_print(std::ostream& stream) const override { print(stream); }
  at::Tensor forward(const at::Tensor& input) { return compute(input); }

  /// What the layer was made with.
  ColumnParallelLinearOptions options;
};
TORCH_MODULE(ColumnParallelLinear);

/// A linear layer whose inputs are split: the ranks' partial products are summed, and the bias is
/// added once. Its initial values are the slices of `torch::nn::Linear`'s under the same seed.
///
///     sw::RowParallelLinear down(4 * width, width, groups.tensor());
///     auto y = down(torch::gelu(up(x)));  // [..., width], the same on every rank
class RowParallelLinearImpl : public torch::nn::Cloneable<RowParallelLinearImpl>,
                              public LinearBase {
 public:
  RowParallelLinearImpl(int64_t in_features, int64_t out_features, const Group& group)
      : RowParallelLinearImpl({in_features, out_features}, group) {}
  RowParallelLinearImpl(const RowParallelLinearOptions& options, const Group& group);

  void reset() override { build(*this, {options, group()}); }
  void pretty_print(std::ostream& stream) const override { print(stream); }
  at::Tensor forward(const at::Tensor& input) { return compute(input); }

  /// What the layer was made with.
  RowParallelLinearOptions options;
};
TORCH_MODULE(RowParallelLinear);

}  // namespace shardwise
