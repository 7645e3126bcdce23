#include "shardwise/layers/sharded_weight.h"

#include <ATen/Functions.h>

#include <array>
#include <cmath>

#include "layers/data_shard.h"
#include "layers/gathered_rows.h"
#include "layers/gradient_sum.h"
#include "layers/int8_codes.h"
#include "layers/stage_marks.h"
#include "shardwise/layers/skip_init.h"
#include "shardwise/parallel/collectives.h"
#include "util/require.h"
#include "util/row_blocks.h"

namespace shardwise::detail {
namespace {

// An unfilled parameter starts with a NaN and an infinity, and has no other value written. That
// mark survives `to`, `clone` and scaling, and any way of filling the parameter removes it. Weights
// that have diverged to NaN do not have it.

/// The first two values, or as many as there are.
at::Tensor first_values(const at::Tensor& parameter) {
  if (!parameter.defined()) return at::empty({0});
  return parameter.detach().as_strided({std::min<int64_t>(2, parameter.numel())}, {1});
}

void mark_unfilled(const at::Tensor& parameter) {
  first_values(parameter).fill_(INFINITY).slice(0, 0, 1).fill_(NAN);
}

bool is_unfilled(const at::Tensor& parameter) {
  const at::Tensor first = first_values(parameter);
  return first.numel() > 0 && first[0].isnan().item<bool>() &&
         first.slice(0, 1).isinf().all().item<bool>();
}

at::Tensor empty_shard_of(std::vector<int64_t> shape, const Split& split,
                          at::TensorOptions options) {
  shape[split.dim] = split.partition.size(split.group.rank());
  return at::empty(shape, options);
}

void keep_shard(const at::Tensor& parameter, const Split& split) {
  // A tied parameter has already been cut, by the other layer.
  if (split.group.size() == 1 || parameter.size(split.dim) != split.partition.total()) return;
  parameter.mutable_grad().reset();
  if (!is_unfilled(parameter)) return parameter.set_data(local_part(parameter, {split}));
  parameter.set_data(empty_shard_of(parameter.sizes().vec(), split, parameter.options()));
  mark_unfilled(parameter);
}

// Users' archives hold this key and these words, so they must never change.
constexpr const char* kShardKey = "shardwise_part";
constexpr const char* kWholeLayer = "the whole layer";

std::string shard_id(const Split& split) {
  if (split.group.size() == 1) return kWholeLayer;
  return concat("part ", split.group.rank(), " of ", split.partition, " along dim ", split.dim,
                split.segments.size() > 1 ? " fused " + join(split.segments, ":") : "",
                split.segment_partitions.empty() ? "" : " as " + join(split.segment_partitions));
}

std::string shard_id(const Placement& placement) {
  if (placement.size() == 1) return shard_id(placement[0]);
  return concat("part ", placement[1].group.rank(), " of ", placement[1].partition,
                " of the rows of ", shard_id(placement[0]));
}

}  // namespace

Placement ShardedWeight::placement() const {
  const auto shard = data_shard();
  return shard ? Placement{split_, shard->split()} : Placement{split_};
}

at::Tensor ShardedWeight::new_shard(int64_t rows, int64_t columns) {
  if (!gathered_.expired()) {
    throw ConfigError("a layer cannot be cloned or reset while a GatheredWeights holds it");
  }
  if (data_shard_) data_shard_ = data_shard_->for_clone();
  std::vector<int64_t> shape = {rows, columns};
  for (const Split& split : placement())
    shape[split.dim] = split.partition.size(split.group.rank());
  return at::empty(shape);
}

void ShardedWeight::shard_over_data(std::shared_ptr<DataShard> shard, const at::Tensor& weight,
                                    const at::Tensor& scales, bool is_cut) {
  data_shard_ = std::move(shard);
  if (is_cut) return;
  const Split& split = data_shard_->split();
  const at::Tensor& marked = scales.defined() ? scales : weight;
  const bool has_values = !is_unfilled(marked);
  weight.mutable_grad().reset();
  for (const at::Tensor& x : {weight, scales}) {
    if (!x.defined()) continue;
    // `sync_parameters` could not make the copies agree afterwards.
    x.set_data(has_values ? scatter(x, 0, /*root=*/0, split.group, split.partition)
                          : empty_shard_of(x.sizes().vec(), split, x.options()));
  }
  if (!has_values) mark_unfilled(marked);
}

std::shared_ptr<void> ShardedWeight::hold_gathered(const at::Tensor& weight,
                                                   const at::Tensor& scales,
                                                   std::shared_ptr<void> tied) {
  std::shared_ptr<void> held = tied ? std::move(tied) : gathered_.lock();
  if (!held) {
    auto both = std::make_shared<std::array<std::optional<GatheredRows>, 2>>();
    (*both)[0].emplace(weight, *data_shard_);
    if (scales.defined()) (*both)[1].emplace(scales, *data_shard_);
    held = both;
  }
  data_shard_->forget_weight();
  gathered_ = held;
  return held;
}

at::Tensor ShardedWeight::gathered(const at::Tensor& weight) const {
  const auto shard = data_shard();
  return shard ? shard->gather(weight) : weight;
}

void ShardedWeight::shard(Split split, const at::Tensor& weight, const at::Tensor& bias) {
  if (data_shard_) throw ConfigError("the layer is split over `data`; call fully_shard after this");
  refuse_if_placed(weight, "split");
  check_not_summed_over(weight, split.group);
  split_ = std::move(split);
  keep_shard(weight, split_);
  // A bias has one value for each row of the weight, so it is split only when the rows are.
  if (bias.defined() && split_.dim == 0) keep_shard(bias, split_);
}

bool ShardedWeight::skip_init(const at::Tensor& weight, const at::Tensor& bias) {
  if (!SkipInit::is_active()) return false;
  maybe_unfilled_ = true;
  mark_unfilled(weight);
  mark_unfilled(bias);
  return true;
}

bool ShardedWeight::is_filled(const at::Tensor& weight, const at::Tensor& bias) const {
  return !maybe_unfilled_ || !(is_unfilled(weight) || is_unfilled(bias));
}

void ShardedWeight::require_filled(const at::Tensor& weight, const at::Tensor& bias) {
  if (!maybe_unfilled_) return;
  require(
      is_filled(weight, bias),
      "the layer was built under SkipInit and never filled; load it, or call reset_parameters()");
  maybe_unfilled_ = false;
}

at::Tensor ShardedWeight::quantize(const at::Tensor& weight) const {
  const at::Tensor values = weight.detach();
  bool has_values = !(maybe_unfilled_ && is_unfilled(values));
  const auto floats = values.options().dtype(at::kFloat);
  at::Tensor maxima = has_values ? row_maxima(values) : at::zeros({values.size(0)}, floats);
  if (split_.dim == 1) {
    all_reduce_(maxima, group(), ReduceOp::Max);
    // An empty shard has no room for the mark.
    has_values =
        all_reduce(at::scalar_tensor(has_values, at::kInt), group(), ReduceOp::Min).item<bool>();
  }
  at::Tensor scales = scales_of(maxima);
  const at::Tensor codes = at::empty(values.sizes(), floats.dtype(at::kChar));
  const int64_t step = rows_in_a_block(values.size(1));
  for (int64_t row = 0; has_values && row < values.size(0); row += step) {
    const auto rows = [&](const at::Tensor& x) { return x.slice(0, row, row + step); };
    encode_rows(rows(codes), rows(values), rows(scales));
  }
  if (!has_values) mark_unfilled(scales);
  weight.mutable_grad().reset();
  weight.set_requires_grad(false).set_data(codes);
  return scales;
}

std::map<std::string, Placement> ShardedWeight::placements(const at::Tensor& bias,
                                                           const at::Tensor& scales) const {
  std::map<std::string, Placement> all = {{"weight", placement()}};
  if (split_.dim == 0 && bias.defined()) all["bias"] = {split_};
  Placement of_rows = placement();
  std::erase_if(of_rows, [](const Split& split) { return split.dim != 0; });
  if (!of_rows.empty() && scales.defined()) all["weight_scale"] = of_rows;
  return all;
}

void refuse_if_quantized(const at::Tensor& scales, const std::string& label,
                         const std::string& action) {
  if (!scales.defined()) return;
  throw ConfigError(
      concat(label, " is quantized, so it cannot be ", action, "; do that before sw::quantize"));
}

void ShardedWeight::write_shard_id(torch::serialize::OutputArchive& archive) const {
  const std::string id = shard_id(placement());
  if (id != kWholeLayer) archive.write(kShardKey, c10::IValue(id));
}

void ShardedWeight::check_archive(torch::serialize::InputArchive& archive,
                                  const torch::nn::Module& layer, const std::string& label) const {
  c10::IValue id;
  const std::string saved = archive.try_read(kShardKey, id) ? id.toStringRef() : kWholeLayer;
  if (saved != shard_id(placement())) {
    throw CheckpointError(concat("torch::load into ", label, ": the file holds ", saved,
                                 ", but this rank holds ", shard_id(placement()),
                                 "; use sw::save and sw::load, which suit any layout"));
  }
  for (const auto& parameter : layer.named_parameters(/*recurse=*/false)) {
    at::Tensor stored;
    archive.read(parameter.key(), stored);
    if ((stored.scalar_type() == at::kChar) != (parameter->scalar_type() == at::kChar)) {
      throw CheckpointError(concat("torch::load into ", label,
                                   ": only one of the file and the layer is quantized; call "
                                   "sw::quantize on both or on neither"));
    }
    if (stored.sizes() == parameter->sizes()) continue;
    throw CheckpointError(concat("torch::load into ", label, ": `", parameter.key(),
                                 "` has the shape ", stored.sizes(), " in the file, but ",
                                 parameter->sizes(), " here; build the layer as it was saved"));
  }
}

}  // namespace shardwise::detail
