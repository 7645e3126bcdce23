#include "shardwise/layers/linear.h"

#include <ATen/OpMathType.h>
#include <torch/nn/init.h>

#include <cmath>

#include "layers/gradient_sum.h"
#include "layers/labels.h"
#include "layers/linear/autocast.h"
#include "layers/linear/linear_function.h"
#include "layers/linear/linear_loss.h"
#include "parallel/collectives/arguments.h"
#include "parallel/groups/communicator.h"
#include "parallel/sharding/split.h"
#include "shardwise/parallel/primitives.h"
#include "util/row_blocks.h"

namespace shardwise {
namespace {

using at::Tensor;
using detail::concat;

/// Draws a `[rows, columns]` tensor block by block, and copies this rank's part into `local`. On
/// the CPU generator, uniform values drawn in blocks equal those of one whole draw.
template <typename Draw>
void draw_part(const Tensor& local, int64_t rows, int64_t columns, const Split& split, Draw draw) {
  const int64_t block_rows = detail::rows_in_a_block(columns);
  const auto runs = detail::runs_of(split, split.group.rank());
  const Tensor buffer = at::empty({std::min(block_rows, rows), columns}, local.dtype());
  for (int64_t first = 0; first < rows; first += block_rows) {
    const Tensor block = buffer.narrow(0, 0, std::min(block_rows, rows - first));
    draw(block);
    if (split.dim == 0) {
      detail::copy_runs(block, 0, first, runs, local);
    } else {
      detail::copy_runs(block, 1, 0, runs, local.narrow(0, first, block.size(0)));
    }
  }
}

}  // namespace

void LinearBase::build(torch::nn::Module& module) {
  detail::refuse_if_quantized(weight_scale, spec_.label, "cloned or reset");
  // A clone throws in forward unless it is tied again.
  if (tied_to_) original_table_ = std::exchange(*tied_to_, {});
  weight = module.register_parameter(
      "weight", spec_.sharded.empty_shard(spec_.out_features, spec_.in_features));
  bias = module.register_parameter("bias", spec_.has_bias ? at::empty({weight.size(0)}) : Tensor(),
                                   /*requires_grad=*/spec_.has_bias);
  if (!spec_.sharded.skip_init(weight, bias)) reset_parameters();
}

void LinearBase::assign(const LinearBase& other) {
  if (tied_to_) {
    weight.set_data(other.weight.detach());
    is_tied_clone_ = tied_to_->lock() != other.original_table_.lock();
  } else {
    weight = other.weight;
    tied_to_ = other.tied_to_;
  }
  bias = other.bias;
  weight_scale = other.weight_scale;
  Labelled::operator=(other);
  spec_ = other.spec_;
}

void LinearBase::tie(const Embedding& embedding) {
  detail::refuse_if_quantized(weight_scale, spec_.label, "tied");
  detail::refuse_if_quantized(embedding->weight_scale, "The table", "tied");
  const auto describe_tensor = [](const Tensor& x, const Placement& placement) {
    return concat(at::IntArrayRef(detail::whole_shape(x.sizes(), placement)), " ",
                  placement[0].group.size() == 1 ? "whole" : detail::describe(placement));
  };
  const std::string ours = describe_tensor(weight, {spec_.sharded.split()});
  const std::string theirs =
      describe_tensor(embedding->weight, embedding->placements().at("weight"));
  if (ours != theirs) {
    throw ConfigError(concat(spec_.label, " cannot be tied: its weight is ", ours,
                             ", and the table is ", theirs,
                             "; tie a column layer of the same sizes, on the same group"));
  }
  if (detail::is_summed(weight) && !detail::is_summed(embedding->weight)) {
    throw ConfigError(spec_.label +
                      " is in SharedWeights and the table is not, so a tie would lose the "
                      "sum; share both, or pass the table's weight through copy_to instead");
  }
  weight = embedding->weight;
  tied_to_ = embedding.ptr();
  is_tied_clone_ = false;
}

void LinearBase::reshape(detail::LinearSpec spec) {
  detail::refuse_if_quantized(weight_scale, spec_.label, "split");
  if (group().size() > 1 || spec.in_features != spec_.in_features ||
      spec.out_features != spec_.out_features) {
    throw ConfigError(concat(spec_.label, " cannot become ", spec.label,
                             "; split a layer once, with its own sizes"));
  }
  spec_.sharded.shard(spec.sharded.split(), weight, bias);
  spec.sharded = spec_.sharded;  // now the same split, and it knows whether the weight is filled
  spec.has_bias = spec_.has_bias;
  spec_ = std::move(spec);
  label() = {spec_.label, group()};
}

void LinearBase::reset_parameters() {
  detail::refuse_if_quantized(weight_scale, spec_.label, "initialized");
  const torch::NoGradGuard no_grad;
  // A block has the whole layer's fan-in, so the stock rule gives it the stock bounds.
  draw_part(weight, spec_.out_features, spec_.in_features, spec_.sharded.split(),
            [](const Tensor& block) { torch::nn::init::kaiming_uniform_(block, std::sqrt(5)); });
  if (!bias.defined()) return;
  const double bound = 1 / std::sqrt(spec_.in_features);
  const Tensor whole = at::empty({spec_.out_features}, bias.dtype()).uniform_(-bound, bound);
  bias.copy_(spec_.is_column() ? local_part(whole, {spec_.sharded.split()}) : whole);
}

bool LinearBase::is_filled() const {
  return spec_.sharded.is_filled(weight_scale.defined() ? weight_scale : weight, bias);
}

int64_t LinearBase::local_pieces() const {
  const auto& by_segment = spec_.sharded.split().segment_partitions;
  return (by_segment.empty() ? partition() : by_segment[0]).size(group().rank()) / spec_.piece_size;
}

std::map<std::string, Placement> LinearBase::placements() const {
  return spec_.sharded.placements(bias, weight_scale);
}

// A parent's `clone()` ties new children in `reset()`, and then assigns to them. But a container
// among them replaces its own children, and leaves this layer tied to a table outside the model.
bool LinearBase::tie_came_apart() const {
  if (!tied_to_) return false;
  const auto table = tied_to_->lock();
  return !table || (is_tied_clone_ && !table->was_assigned_);
}

void LinearBase::check_input(const Tensor& input) {
  const int64_t width =
      spec_.is_column() || spec_.has_whole_io ? spec_.in_features : weight.size(1);
  try {
    spec_.sharded.require_filled(weight_scale.defined() ? weight_scale : weight, bias);
    detail::require(
        !tie_came_apart(),
        "the embedding that it was tied to is gone, as after clone() when the two are not "
        "children of one module; call tie_weight again");
    detail::check_tensor(input);
    detail::require(input.dim() > 0 && input.size(-1) == width, "the input has the shape ",
                    input.sizes(), ", but its last dimension must be ", width,
                    width == spec_.in_features
                        ? ""
                        : ", this rank's part; give the column layer before it the same pieces, "
                          "or set input_is_parallel(false) for a whole input");
    if (!spec_.sequence_dim) return;
    detail::require(detail::wrap_dim(*spec_.sequence_dim, input.sizes()) != input.dim() - 1,
                    "sequence_dim ", *spec_.sequence_dim, " is the feature dimension of the shape ",
                    input.sizes(), "; give an earlier one");
  } catch (const detail::InvalidArgument& invalid) {
    group().communicator().fail_call("forward", invalid.what());
  }
}

Tensor LinearBase::compute(const Tensor& input) {
  const detail::LayerScope scope(label(), group(), input);
  check_input(input);
  const bool has_whole_io = spec_.has_whole_io && group().size() > 1;
  const Tensor x =
      has_whole_io && !spec_.is_column() ? split_to(input, -1, group(), partition()) : input;
  Tensor y = weight_scale.defined() ? multiply_codes(x) : multiply(x, bias);
  if (!has_whole_io || !spec_.is_column()) return y;
  return detail::unfuse(gather_from(y, -1, group(), partition()), -1, spec_.sharded.split());
}

Tensor LinearBase::cross_entropy(const Tensor& input, const Tensor& target,
                                 const detail::LossOptions& options) {
  const detail::LayerScope scope(label(), group(), input);
  const detail::CallScope caller("cross_entropy");
  check_input(input);
  const bool widens = detail::sums_gradient_in_float32(input, weight, group());
  const Tensor cast = weight_scale.defined() ? input.to(at::toOpMathType(input.scalar_type()))
                                             : detail::autocast(input);
  const Tensor own = widens ? cast.to(at::kFloat) : cast;
  const Tensor whole = spec_.sequence_dim ? all_gather_with_grad(own, *spec_.sequence_dim, group())
                                          : copy_to(own, group());
  try {
    detail::require(spec_.is_column() && spec_.sharded.split().segments.size() <= 1,
                    "the logits must come from a column layer without segments");
    detail::check_target(whole.sizes().slice(0, whole.dim() - 1), target, spec_.out_features,
                         options);
  } catch (const detail::InvalidArgument& invalid) {
    group().communicator().fail_call("check", invalid.what());
  }
  return detail::linear_loss(whole, cast.scalar_type(), weight, weight_scale, bias, target,
                             partition(), group(), options);
}

Tensor LinearBase::multiply(const Tensor& input, const Tensor& offsets) const {
  if (group().size() == 1) return detail::local_linear(input, weight, offsets);
  const auto product = spec_.is_column() ? detail::column_linear : detail::row_linear;
  return product(input, weight, offsets, group(), spec_.sequence_dim);
}

// In float32 at least, since the sums of unscaled codes would overflow float16.
Tensor LinearBase::multiply_codes(const Tensor& input) const {
  const at::ScalarType dtype = detail::autocast_dtype(input);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Tensor y = multiply(input.to(at::toOpMathType(dtype)), {}) * weight_scale;
  if (!bias.defined()) return y.to(dtype);
  const Tensor offsets = bias.to(y.scalar_type());
  const bool sees_some_tokens = !spec_.is_column() && spec_.sequence_dim;
  return (y + (sees_some_tokens ? copy_to(offsets, group()) : offsets)).to(dtype);
}

void LinearBase::note_part(torch::serialize::OutputArchive& archive) const {
  spec_.sharded.write_shard_id(archive);
}

void LinearBase::check_part(torch::serialize::InputArchive& archive,
                            const torch::nn::Module& module) const {
  spec_.sharded.check_archive(archive, module, spec_.label);
}

void LinearBase::print(std::ostream& stream) const {
  if (group().name() == Group().name()) {
    stream << std::boolalpha << "shardwise::Linear(in_features=" << spec_.in_features
           << ", out_features=" << spec_.out_features << ", bias=" << spec_.has_bias
           << (weight_scale.defined() ? ", int8)" : ")");
    return;
  }
  stream << std::boolalpha << "shardwise::" << (spec_.is_column() ? "Column" : "Row")
         << "ParallelLinear(in_features=" << spec_.in_features
         << ", out_features=" << spec_.out_features << ", bias=" << spec_.has_bias
         << ", group=" << group().name() << ", partition=" << partition();
  if (!spec_.sharded.split().segments.empty())
    stream << ", segments=" << at::IntArrayRef(spec_.sharded.split().segments);
  if (const auto& parts = spec_.sharded.split().segment_partitions; !parts.empty())
    stream << ", segment_partitions=[" << detail::join(parts) << "]";
  if (spec_.has_whole_io)
    stream << (spec_.is_column() ? ", gather_output=true" : ", input_is_parallel=false");
  if (spec_.sequence_dim) stream << ", sequence_dim=" << *spec_.sequence_dim;
  stream << (weight_scale.defined() ? ", int8)" : ")");
}

}  // namespace shardwise
