#include "shardwise/layers/embedding.h"

#include <ATen/OpMathType.h>

#include "layers/data_shard.h"
#include "layers/labels.h"
#include "layers/look_up.h"
#include "layers/stage_marks.h"
#include "parallel/collectives/arguments.h"
#include "parallel/collectives/replicated_inputs.h"
#include "parallel/groups/communicator.h"
#include "parallel/sharding/split.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise {
namespace {

std::string embedding_label(const torch::nn::EmbeddingOptions& options) {
  return detail::concat("Embedding(", options.num_embeddings(), ", ", options.embedding_dim(), ")");
}

Split rows_over(const torch::nn::EmbeddingOptions& options, const Group& group) {
  const int64_t rows = options.num_embeddings();
  if (rows < 1 || options.embedding_dim() < 1) {
    throw ConfigError(embedding_label(options) + ": give sizes of 1 or more");
  }
  if (options.padding_idx() && (*options.padding_idx() < -rows || *options.padding_idx() >= rows)) {
    throw ConfigError(embedding_label(options) + ": padding_idx is not a row of the table");
  }
  const at::Tensor& given = options._weight();
  if (given.defined() && !given.sizes().equals({rows, options.embedding_dim()})) {
    throw ConfigError(detail::concat(embedding_label(options), ": _weight has the shape ",
                                     given.sizes(), "; give the whole table"));
  }
  return {0, Partition::even(rows, group.size()), group};
}

}  // namespace

EmbeddingImpl::EmbeddingImpl(torch::nn::EmbeddingOptions options_, const Group& group,
                             std::optional<int64_t> sequence_dim)
    : options(std::move(options_)),
      sharded_(rows_over(options, group)),
      sequence_dim_(sequence_dim) {
  if (options.padding_idx() && *options.padding_idx() < 0) {
    options.padding_idx(*options.padding_idx() + options.num_embeddings());
  }
  label() = {embedding_label(options), group};
  EmbeddingImpl::reset();
}

EmbeddingImpl& EmbeddingImpl::operator=(const EmbeddingImpl& other) {
  if (this == &other) return *this;
  Cloneable::operator=(other);
  Labelled::operator=(other);
  options = other.options;
  sharded_ = other.sharded_;
  sequence_dim_ = other.sequence_dim_;
  was_assigned_ = true;
  weight_scale = other.weight_scale;
  decoded_dtype_ = other.decoded_dtype_;
  weight.set_data(other.weight.detach());
  parameters_["weight"] = weight;
  return *this;
}

void EmbeddingImpl::to(torch::Dtype dtype, bool non_blocking) {
  if (!weight_scale.defined()) return Module::to(dtype, non_blocking);
  decoded_dtype_ = dtype;
}

void EmbeddingImpl::to(torch::Device device, torch::Dtype dtype, bool non_blocking) {
  if (!weight_scale.defined()) return Module::to(device, dtype, non_blocking);
  to(device, non_blocking);
  decoded_dtype_ = dtype;
}

void EmbeddingImpl::reset() {
  detail::refuse_if_quantized(weight_scale, embedding_label(options), "cloned or reset");
  if (options._weight().defined()) {
    weight = register_parameter("weight", local_part(options._weight(), {sharded_.split()}));
    options._weight(at::Tensor());  // or every rank would keep the whole table
    return;
  }
  weight = register_parameter(
      "weight", sharded_.new_shard(options.num_embeddings(), options.embedding_dim()));
  if (!sharded_.skip_init(weight)) reset_parameters();
}

void EmbeddingImpl::reset_parameters() {
  detail::refuse_if_quantized(weight_scale, embedding_label(options), "initialized");
  // The CPU generator makes normal values 16 at a time. Blocks equal one whole draw if each is a
  // multiple of 16 values, except the last, which must have at least 16.
  constexpr int64_t kBlock = 1 << 18;
  const torch::NoGradGuard no_grad;
  const int64_t total = options.num_embeddings() * options.embedding_dim();
  const detail::Run mine{first_row() * options.embedding_dim(), 0, weight.numel()};
  const at::Tensor buffer = at::empty({std::min(total, kBlock + 16)}, weight.dtype());
  for (int64_t first = 0; first < total;) {
    const int64_t length = total - first < kBlock + 16 ? total - first : kBlock;
    const at::Tensor block = buffer.narrow(0, 0, length).normal_();
    detail::copy_runs(block, 0, first, {mine}, weight.view(-1));
    first += length;
  }
  if (const auto row = local_padding_row()) weight[*row].zero_();
}

bool EmbeddingImpl::is_filled() const {
  return sharded_.is_filled(weight_scale.defined() ? weight_scale : weight);
}

int64_t EmbeddingImpl::first_row() const {
  const auto shard = sharded_.data_shard();
  return partition().offset(group().rank()) + (shard ? shard->first_row() : 0);
}

std::optional<int64_t> EmbeddingImpl::local_padding_row() const {
  const int64_t row = options.padding_idx().value_or(-1) - first_row();
  return row >= 0 && row < weight.size(0) ? std::optional(row) : std::nullopt;
}

void EmbeddingImpl::split(const Group& group, std::optional<int64_t> sequence_dim) {
  detail::refuse_if_quantized(weight_scale, embedding_label(options), "split");
  if (this->group().size() > 1) throw ConfigError(embedding_label(options) + " is already split");
  sharded_.shard(rows_over(options, group), weight);
  sequence_dim_ = sequence_dim;
  label() = {embedding_label(options), group};
}

void EmbeddingImpl::check_ids(const at::Tensor& ids) {
  try {
    detail::check_tensor(ids);
    detail::require(ids.scalar_type() == at::kLong || ids.scalar_type() == at::kInt, "the ids are ",
                    ids.scalar_type(), "; give int64 or int32");
    detail::require_on_this_stage(weight);
    sharded_.require_filled(weight_scale.defined() ? weight_scale : weight);
    detail::check_indices(ids, options.num_embeddings(), "id");
  } catch (const detail::InvalidArgument& invalid) {
    group().communicator().fail_call("forward", invalid.what());
  }
}

at::Tensor EmbeddingImpl::look_up(const at::Tensor& local_ids) {
  const auto shard = sharded_.data_shard();
  const auto for_all_ranks = [&](const at::Tensor& asked) {
    return look_up_own(asked, shard->split().group.size());
  };
  at::Tensor rows = shard ? shard->fetch_rows(local_ids, for_all_ranks) : look_up_own(local_ids, 1);
  return weight_scale.defined() || rows.dtype() == weight.dtype() ? rows : rows.to(weight.dtype());
}

at::Tensor EmbeddingImpl::look_up_own(const at::Tensor& local_ids, int copies) {
  if (weight_scale.defined()) {
    const auto rows = [&](const at::Tensor& table) { return at::embedding(table, local_ids); };
    const auto wide = at::toOpMathType(decoded_dtype_);
    return (rows(weight).to(wide) * rows(weight_scale.unsqueeze(1))).to(decoded_dtype_);
  }
  if (options.max_norm() && local_ids.numel() > 0) {
    const torch::NoGradGuard no_grad;
    // The stock layer rounds both settings to float32.
    at::embedding_renorm_(weight, local_ids.contiguous(), static_cast<float>(*options.max_norm()),
                          static_cast<float>(options.norm_type()));
  }
  // Without ids there is nothing to scale, and CUDA's backward would fail to launch its kernel.
  const bool scales = options.scale_grad_by_freq() && local_ids.numel() > 0;
  return detail::look_up_rows(weight, local_ids,
                              {local_padding_row().value_or(-1), scales, options.sparse(), copies});
}

at::Tensor EmbeddingImpl::forward(const at::Tensor& ids) {
  const detail::LayerScope scope(label(), group(), ids);
  check_ids(ids);
  if (group().size() == 1) return look_up(ids);
  detail::note_replicated(ids, group());

  const at::Tensor local = ids - partition().offset(group().rank());
  const int64_t local_rows = partition().size(group().rank());
  const at::Tensor is_remote = local.lt(0).logical_or_(local.ge(local_rows));
  at::Tensor partial;
  if (options.max_norm() || options.scale_grad_by_freq() || options.sparse() || local_rows == 0) {
    // These options depend on which rows are looked up, and an empty shard has no row 0. So other
    // ranks' ids cannot be replaced by 0, and are left out. `nonzero` synchronizes with a GPU.
    const at::Tensor positions = is_remote.logical_not().flatten().nonzero().flatten();
    auto shape = ids.sizes().vec();
    shape.push_back(options.embedding_dim());
    const at::Tensor rows = look_up(local.flatten().index_select(0, positions));
    partial = at::zeros({ids.numel(), options.embedding_dim()}, rows.options())
                  .index_copy_(0, positions, rows)
                  .view(shape);
  } else {
    partial = look_up(local.masked_fill(is_remote, 0)).masked_fill_(is_remote.unsqueeze(-1), 0);
  }
  return sequence_dim_ ? reduce_scatter_with_grad(partial, *sequence_dim_, group())
                       : reduce_from(partial, group());
}

void EmbeddingImpl::save(torch::serialize::OutputArchive& archive) const {
  Module::save(archive);
  sharded_.write_shard_id(archive);
}

void EmbeddingImpl::load(torch::serialize::InputArchive& archive) {
  sharded_.check_archive(archive, *this, embedding_label(options));
  Module::load(archive);
}

void EmbeddingImpl::pretty_print(std::ostream& stream) const {
  stream << "shardwise::Embedding(num_embeddings=" << options.num_embeddings()
         << ", embedding_dim=" << options.embedding_dim() << ", group=" << group().name()
         << ", partition=" << partition() << (weight_scale.defined() ? ", int8)" : ")");
}

}  // namespace shardwise
