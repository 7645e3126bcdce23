#include "shardwise/models/kv_cache.h"

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

#include "cache_state.h"
#include "rotary.h"
#include "shardwise/errors.h"

namespace shardwise::models {
namespace detail {
namespace {

Activations new_activations(const std::vector<std::shared_ptr<const BlockImpl>>& blocks,
                            int64_t rows, const at::TensorOptions& options) {
  const BlockImpl& block = *blocks.front();
  const auto matrix = [&](int64_t width) { return at::empty({rows, width}, options); };
  const LocalHeads& heads = block.attention->heads;
  const int64_t head_width = block.attention->head_width;
  const int64_t width = block.attention_norm->weight.numel();
  const int64_t queries = heads.queries * head_width;
  Activations all;
  all.residual = matrix(width);
  all.normalized = all.branch = matrix(width);  // which are never needed at the same time
  all.qkv = matrix(queries + 2 * heads.projected);
  all.queries = all.qkv.narrow(1, 0, queries);
  all.keys = all.own_keys = all.qkv.narrow(1, queries, heads.projected);
  all.values = all.own_values = all.qkv.narrow(1, queries + heads.projected, heads.projected);
  all.attended = matrix(queries);
  const auto dense = std::ranges::find_if(blocks, [](const auto& one) { return !one->mixture; });
  if (dense != blocks.end()) {
    const Mlp& mlp = (*dense)->mlp;
    all.up = matrix(mlp->up->partition().size(mlp->up->group().rank()));
    all.activated = all.up.narrow(1, 0, mlp->down->weight.size(1));
  }
  if (!heads.key_features) return all;
  const int64_t features = heads.key_features->total();
  const int64_t own = heads.key_features->offset(block.attention->qkv->group().rank());
  all.gathered = matrix(2 * features);
  all.own_keys_gathered = all.gathered.narrow(1, own, heads.projected);
  all.own_values_gathered = all.gathered.narrow(1, features + own, heads.projected);
  const int64_t first = heads.first_key * head_width;
  all.keys = all.gathered.narrow(1, first, heads.keys * head_width);
  all.values = all.gathered.narrow(1, features + first, heads.keys * head_width);
  return all;
}

}  // namespace

Activations Activations::first_rows(int64_t count) const {
  Activations cut = *this;
  for (at::Tensor* x :
       {&cut.residual, &cut.normalized, &cut.branch, &cut.qkv, &cut.queries, &cut.own_keys,
        &cut.own_values, &cut.gathered, &cut.own_keys_gathered, &cut.own_values_gathered, &cut.keys,
        &cut.values, &cut.attended, &cut.up, &cut.activated}) {
    if (x->defined()) *x = x->narrow(0, 0, count);
  }
  return cut;
}

CacheState::CacheState(const CausalLMImpl& model, int64_t batch, int64_t capacity)
    : model(&model), capacity(capacity), sequences(batch) {
  const Config& config = model.config;
  const at::Tensor& weight = model.norm->weight;
  const auto wide = at::dtype(at::toOpMathType(weight.scalar_type())).device(weight.device());
  // Rounding to 16 bits would magnify the tiny differences between layouts and batches. A GPU's
  // products round their inputs anyway, and its memory is scarce.
  const auto stored = weight.is_cpu() ? wide : wide.dtype(weight.scalar_type());
  const BlockImpl& block = *model.blocks->ptr<BlockImpl>(model.first_block);
  for (int64_t depth = model.first_block; depth < model.end_block; ++depth) {
    blocks.push_back(model.blocks->ptr<BlockImpl>(depth));
    keys.push_back(
        at::empty({batch, block.attention->heads.keys, capacity, config.head_width}, stored));
    values.push_back(at::empty_like(keys.back()));
  }
  if (config.rope) {
    frequencies = at::stack({frequencies_of(*config.rope, false, weight.device()),
                             frequencies_of(*config.rope, true, weight.device())});
  }
  if (config.window_rope)
    window_frequencies = frequencies_of(*config.window_rope, false, weight.device());
  latest = storage = new_activations(blocks, std::min(kMaxRows, batch * capacity), wide);
}

}  // namespace detail

KvCache CausalLMImpl::make_cache(int64_t batch, int64_t capacity) const {
  if (batch < 1 || capacity < 1 || capacity > config.context) {
    throw Error(c10::str("make_cache(", batch, ", ", capacity,
                         "): give a batch of 1 or more, and a ",
                         "capacity from 1 to the model's context of ", config.context));
  }
  if (!tokens->is_filled() || !head->is_filled() ||
      !blocks->ptr<BlockImpl>(first_block)->attention->qkv->is_filled()) {
    throw Error("make_cache: the model was built under SkipInit and never filled; load it first");
  }
  return KvCache(std::make_unique<detail::CacheState>(*this, batch, capacity));
}

KvCache::KvCache(std::unique_ptr<detail::CacheState> state) : state_(std::move(state)) {}
KvCache::KvCache(KvCache&&) noexcept = default;
KvCache& KvCache::operator=(KvCache&&) noexcept = default;
KvCache::~KvCache() = default;

int64_t KvCache::batch() const { return std::ssize(state_->sequences); }

int64_t KvCache::capacity() const { return state_->capacity; }

const std::vector<int64_t>& KvCache::tokens(int64_t sequence) const {
  if (sequence >= 0 && sequence < batch()) return state_->sequences[sequence].tokens;
  throw Error(c10::str("KvCache: there is no sequence ", sequence, " in a batch of ", batch()));
}

void KvCache::truncate(int64_t sequence, int64_t length) {
  if (const int64_t held = this->length(sequence); length < 0 || length > held) {
    throw Error(c10::str("KvCache: sequence ", sequence, " has ", held,
                         " tokens, so it cannot be truncated to ", length));
  }
  state_->sequences[sequence].tokens.resize(length);
}

int64_t KvCache::bytes() const {
  return 2 * std::ssize(state_->keys) * static_cast<int64_t>(state_->keys[0].nbytes());
}

}  // namespace shardwise::models
