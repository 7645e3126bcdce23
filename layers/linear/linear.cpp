#include "shardwise/layers/linear.h"

#include <ATen/OpMathType.h>
#include <torch/nn/init.h>

#include <cmath>

#include "layers/gradient_sum.h"
#include "layers/labels.h"
#include "layers/linear/autocast.h"
#include "layers/linear/linear_function.h"
#include "layers/linear/linear_loss.h"
#include "layers/stage_marks.h"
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
void draw_part(const Tensor& local, int64_t rows, int64_t columns, const Placement& placement,
               Draw draw) {
  const int64_t block_rows = detail::rows_in_a_block(columns);
  const auto row_runs = detail::runs_along(placement, 0, rows);
  const auto column_runs = detail::runs_along(placement, 1, columns);
  const Tensor buffer = at::empty({std::min(block_rows, rows), columns}, local.dtype());
  for (int64_t first = 0; first < rows; first += block_rows) {
    const Tensor block = buffer.narrow(0, 0, std::min(block_rows, rows - first));
    draw(block);
    for (const detail::Run& run : column_runs) {
      detail::copy_runs(block.narrow(1, run.whole, run.length), 0, first, row_runs,
                        local.narrow(1, run.local, run.length));
    }
  }
}

}  // namespace

void LinearBase::build(torch::nn::Module& module) {
  detail::refuse_if_quantized(weight_scale, spec_.label, "cloned or reset");
  // A clone throws in forward unless it is tied again.
  if (tied_to_) original_table_ = std::exchange(*tied_to_, {});
  weight = module.register_parameter(
      "weight", spec_.sharded.new_shard(spec_.out_features, spec_.in_features));
  const int64_t rows = spec_.is_column() ? partition().size(group().rank()) : spec_.out_features;
  bias = module.register_parameter("bias", spec_.has_bias ? at::empty({rows}) : Tensor(),
                                   /*requires_grad=*/spec_.has_bias);
  if (lora_a.defined()) {  // in a clone, which gets their values next
    lora_a = module.register_parameter("lora_a", at::zeros_like(lora_a.detach()));
    lora_b = module.register_parameter("lora_b", at::zeros_like(lora_b.detach()));
  }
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
  lora_a = other.lora_a;
  lora_b = other.lora_b;
  lora_blocks_ = other.lora_blocks_;
  Labelled::operator=(other);
  spec_ = other.spec_;
}

void LinearBase::tie(const Embedding& embedding) {
  detail::refuse_if_quantized(weight_scale, spec_.label, "tied");
  detail::refuse_if_quantized(embedding->weight_scale, "The table", "tied");
  for (const Tensor& one : {weight, embedding->weight}) detail::refuse_if_placed(one, "tie_weight");
  const auto describe_tensor = [](const Tensor& x, const Placement& placement) {
    const bool is_whole = placement.back().group.size() == 1;
    return concat(at::IntArrayRef(detail::whole_shape(x.sizes(), placement)), " ",
                  is_whole ? "whole" : detail::describe(placement));
  };
  const std::string ours = describe_tensor(weight, spec_.sharded.placement());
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
  if (lora_a.defined()) {
    throw ConfigError(spec_.label +
                      " has adapters, so it cannot be split; call add_lora after that");
  }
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
  draw_part(weight, spec_.out_features, spec_.in_features, spec_.sharded.placement(),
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
  auto all = spec_.sharded.placements(bias, weight_scale);
  if (lora_a.defined()) all[spec_.is_column() ? "lora_b" : "lora_a"] = {spec_.sharded.split()};
  return all;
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
    detail::require_on_this_stage(weight);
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
  Tensor y = multiply(x);
  if (!has_whole_io || !spec_.is_column()) return y;
  return detail::unfuse(gather_from(y, -1, group(), partition()), -1, spec_.sharded.split());
}

Tensor LinearBase::cross_entropy(const Tensor& input, const Tensor& target,
                                 const detail::LossOptions& options) {
  const detail::LayerScope scope(label(), group(), input);
  const detail::CallScope caller("cross_entropy");
  check_input(input);
  const auto check_target = [&](const Tensor& rows) {
    try {
      detail::require(spec_.is_column() && spec_.sharded.split().segments.size() <= 1,
                      "the logits must come from a column layer without segments");
      detail::check_target(rows.sizes().slice(0, rows.dim() - 1), target, spec_.out_features,
                           options);
    } catch (const detail::InvalidArgument& invalid) {
      group().communicator().fail_call("check", invalid.what());
    }
  };
  if (lora_a.defined()) {
    const Tensor logits = multiply(input);
    check_target(logits);
    return detail::cross_entropy_of(logits, target, partition(), group(), options);
  }
  const bool widens = detail::sums_gradient_in_float32(input, weight, group());
  const Tensor cast = weight_scale.defined() ? input.to(at::toOpMathType(input.scalar_type()))
                                             : detail::autocast(input);
  const Tensor own = widens ? cast.to(at::kFloat) : cast;
  const Tensor whole = spec_.sequence_dim ? all_gather_with_grad(own, *spec_.sequence_dim, group())
                                          : copy_to(own, group());
  check_target(whole);
  return detail::linear_loss(whole, cast.scalar_type(), operands(), target, partition(), group(),
                             options);
}

detail::LinearOperands LinearBase::operands() const {
  detail::LinearOperands all{weight, bias, weight_scale, spec_.sharded.data_shard()};
  if (!lora_a.defined()) return all;
  // Every rank has the whole of one factor, and gets only a part of its gradient.
  all.lora_a = spec_.is_column() ? copy_to(lora_a, group()) : lora_a;
  all.lora_b = spec_.is_column() ? lora_b : copy_to(lora_b, group());
  all.lora_blocks = lora_blocks_;
  return all;
}

Tensor LinearBase::multiply(const Tensor& input) const {
  const auto product = [&](const Tensor& x, const detail::LinearOperands& by) {
    if (group().size() == 1) return detail::local_linear(x, by);
    return (spec_.is_column() ? detail::column_linear : detail::row_linear)(x, by, group(),
                                                                            spec_.sequence_dim);
  };
  detail::LinearOperands by = operands();
  if (!weight_scale.defined()) return product(input, by);
  // In float32 at least, since the sums of unscaled codes would overflow float16.
  const at::ScalarType dtype = detail::autocast_dtype(input);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (bias.defined()) by.bias = bias.to(at::toOpMathType(dtype));
  return product(input.to(at::toOpMathType(dtype)), by).to(dtype);
}

void LinearBase::cast(at::ScalarType dtype, bool non_blocking) {
  const auto cast_to = [&](const Tensor& x, at::ScalarType to) {
    if (x.defined()) x.set_data(x.to(to, non_blocking));
  };
  if (!weight_scale.defined()) cast_to(weight, dtype);
  cast_to(bias, dtype);
  cast_to(lora_a, at::toOpMathType(dtype));
  cast_to(lora_b, at::toOpMathType(dtype));
}

void LinearBase::note_part(torch::serialize::OutputArchive& archive) const {
  spec_.sharded.write_shard_id(archive);
}

void LinearBase::check_part(torch::serialize::InputArchive& archive,
                            const torch::nn::Module& module) const {
  spec_.sharded.check_archive(archive, module, spec_.label);
}

void LinearBase::print(std::ostream& stream) const {
  std::string ending = weight_scale.defined() ? ", int8" : "";
  for (const LoraBlock& block : lora_blocks_) {
    ending += concat(", lora", block.segment ? concat(" of segment ", *block.segment) : "",
                     "(rank=", block.rank, ", alpha=", block.alpha, ")");
  }
  if (group().name() == Group().name()) {
    stream << std::boolalpha << "shardwise::Linear(in_features=" << spec_.in_features
           << ", out_features=" << spec_.out_features << ", bias=" << spec_.has_bias << ending
           << ")";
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
  stream << ending << ")";
}

}  // namespace shardwise
