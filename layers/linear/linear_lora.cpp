// The calls of `LinearBase` that make and remove its LoRA adapters.

#include <ATen/OpMathType.h>
#include <torch/nn/init.h>

#include <cmath>

#include "layers/data_shard.h"
#include "layers/gradient_sum.h"
#include "layers/linear/lora_blocks.h"
#include "layers/stage_marks.h"
#include "parallel/sharding/split.h"
#include "shardwise/layers/linear.h"
#include "util/row_blocks.h"

namespace shardwise {

using at::Tensor;

void LinearBase::add_lora(std::vector<LoraBlock> blocks, const std::string& path) {
  const Split& split = spec_.sharded.split();
  const int64_t rows = spec_.is_column() ? partition().size(group().rank()) : spec_.out_features;
  std::vector<Tensor> draws;
  int64_t widest = 0;
  for (LoraBlock& block : blocks) {
    const detail::Run own = block.segment
                                ? detail::runs_of(split, group().rank()).at(*block.segment)
                                : detail::Run{0, 0, rows};
    block.first_row = own.local;
    block.rows = own.length;
    widest = std::max(widest, block.rank);
    // With the whole layer's fan-in, this is uniform within 1 / sqrt(in), as in PEFT.
    draws.push_back(torch::nn::init::kaiming_uniform_(
        at::empty({block.rank, spec_.in_features}, at::kFloat), std::sqrt(5)));
  }
  const Tensor& like = !weight_scale.defined() ? weight : bias.defined() ? bias : weight_scale;
  const auto options = like.options().dtype(at::toOpMathType(like.scalar_type()));
  const Tensor whole = at::cat(draws);
  lora_a = (spec_.is_column() ? whole : local_part(whole, {split})).to(options).requires_grad_();
  lora_b = at::zeros({rows, widest}, options).requires_grad_();
  lora_blocks_ = std::move(blocks);
  detail::place_like(lora_a, weight);
  detail::place_like(lora_b, weight);
  for (const Tensor& shared : {weight, weight_scale}) {
    detail::sum_gradients_like(lora_a, shared, path + ".lora_a");
    detail::sum_gradients_like(lora_b, shared, path + ".lora_b");
  }
  register_lora();
}

void LinearBase::merge_lora() {
  if (!detail::is_on_other_stages(weight)) add_lora_to_weight();
  lora_a = lora_b = Tensor();
  lora_blocks_.clear();
  register_lora();
}

void LinearBase::add_lora_to_weight() {
  const torch::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto shard = spec_.sharded.data_shard();
  const Tensor b = detail::block_diagonal(lora_b, lora_blocks_)
                       .narrow(0, shard ? shard->first_row() : 0, weight.size(0));
  if (weight_scale.defined()) {
    const Tensor merged = weight.to(b.dtype()).mul_(weight_scale.unsqueeze(1)).addmm_(b, lora_a);
    weight_scale.copy_(spec_.sharded.quantize(merged));
    weight.copy_(merged);
  } else {
    const int64_t step = detail::rows_in_a_block(weight.size(1));
    int64_t row = 0;
    do {  // at least once, so that an empty shard's version changes too
      const Tensor rows = weight.slice(0, row, row + step);
      rows.copy_(at::addmm(rows.to(b.dtype()), b.slice(0, row, row + step), lora_a));
    } while ((row += step) < weight.size(0));
  }
}

}  // namespace shardwise
