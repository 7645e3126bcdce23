// Inference over a cache. The new tokens of all sequences are packed into the rows of one matrix,
// without padding, and only attention tells the sequences apart. It computes what decoder.cpp and
// decoder_block.cpp do, from the same weights, in matrices that the cache keeps.

#include <ATen/ATen.h>

#include "cache_state.h"
#include "embedding_scale.h"
#include "last_stage.h"
#include "rotary.h"
#include "shardwise/errors.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise::models {
namespace {

using at::Tensor;
using detail::Activations;
using detail::CacheState;
using TokenLists = std::vector<std::vector<int64_t>>;

/// The tokens of one pass.
struct Chunk {
  std::vector<inference::Span> spans;
  std::vector<int64_t> ids, positions, is_long;  // for each row
  std::vector<int64_t> last_rows;                // those that end their sequences
};

void normalize_with(const NormImpl& norm, const Tensor& out, const Tensor& x) {
  inference::normalize(out, x, norm.weight, norm.bias, norm.options);
}

void run_attention(const AttentionImpl& attention, const Activations& now, const Chunk& chunk,
                   const Pass& pass, const Tensor& key_cache, const Tensor& value_cache) {
  const LocalHeads& heads = attention.heads;
  inference::linear(now.qkv, now.normalized, *attention.qkv);
  if (heads.key_features) {  // an all-gather, as a sum that needs no new tensor
    inference::zero(now.gathered);
    inference::copy(now.own_keys_gathered, now.own_keys);
    inference::copy(now.own_values_gathered, now.own_values);
    all_reduce_(now.gathered, attention.qkv->group());
  }
  if (attention.query_norm) {
    normalize_with(*attention.query_norm, now.queries, now.queries);
    normalize_with(*attention.key_norm, now.keys, now.keys);
  }
  const Rotation& rotation = attention.window > 0 ? pass.window_rotation : pass.rotation;
  if (rotation.cos.defined()) {
    inference::rotate(now.queries, rotation.cos, rotation.sin, attention.head_width);
    inference::rotate(now.keys, rotation.cos, rotation.sin, attention.head_width);
  }
  inference::attend(now.attended, now.queries, now.keys, now.values, key_cache, value_cache,
                    chunk.spans,
                    {attention.scale, attention.window, heads.queries_per_key,
                     heads.first_query % heads.queries_per_key});
  inference::linear(now.branch, now.attended, *attention.out);
}

void add_branch(const SharedWeights<Norm>& norm, const Activations& now) {
  if (norm) normalize_with(*norm, now.branch, now.branch);
  inference::add(now.residual, now.branch);
}

void run_mlp(const BlockImpl& block, const Activations& now) {
  normalize_with(*block.mlp_norm, now.normalized, now.residual);
  if (block.mixture) {
    block.mixture->decode(now.branch, now.normalized);
  } else {
    inference::linear(now.up, now.normalized, *block.mlp->up);
    inference::activate(now.activated, now.up, block.mlp->activation);
    inference::linear(now.branch, now.activated, *block.mlp->down);
  }
  add_branch(block.mlp_output_norm, now);
}

Pass rotations_of(const Config& config, const CacheState& cache, const Chunk& chunk) {
  const Tensor& like = cache.storage.residual;
  const Tensor positions = at::tensor(chunk.positions).to(like.device());
  const auto rotation = [&](const Tensor& frequencies, const Rope& rope) {
    const Rotation found = detail::rotation_at(positions, frequencies, rope);
    return Rotation{found.cos.to(like.dtype()), found.sin.to(like.dtype())};
  };
  Pass pass;
  pass.rotation = rotation(
      cache.frequencies.index_select(0, at::tensor(chunk.is_long).to(like.device())), *config.rope);
  pass.window_rotation =
      config.window_rope ? rotation(cache.window_frequencies, *config.window_rope) : pass.rotation;
  return pass;
}

/// Fills `now.residual` with the input of this stage's first block.
void start_chunk(const CausalLMImpl& model, const Activations& now, const Chunk& chunk) {
  if (const int stage = model.pipeline.rank(); stage > 0) {
    const Tensor received = recv(stage - 1, model.pipeline);
    if (received.sizes() != now.residual.sizes())
      throw MismatchError(
          "decode: the stages were given different tokens; give all ranks the same");
    now.residual.copy_(received);
    return;
  }
  inference::embed(now.residual, chunk.ids, *model.tokens);
  if (model.config.embedding_scale != 1) now.residual.mul_(detail::embedding_scale(model));
  if (!model.positions) return;
  inference::embed(now.branch, chunk.positions, *model.positions);
  inference::add(now.residual, now.branch);
}

/// On the last stage, it returns the last block's output in the chunk's `last_rows`.
Tensor run_chunk(const CausalLMImpl& model, CacheState& cache, const Chunk& chunk) {
  if (cache.latest.residual.size(0) != std::ssize(chunk.ids)) {
    cache.latest = cache.storage.first_rows(std::ssize(chunk.ids));
  }
  const Activations& now = cache.latest;
  start_chunk(model, now, chunk);
  const Pass pass = model.config.rope ? rotations_of(model.config, cache, chunk) : Pass();
  for (size_t depth = 0; depth < cache.blocks.size(); ++depth) {
    const BlockImpl& block = *cache.blocks[depth];
    normalize_with(*block.attention_norm, now.normalized, now.residual);
    run_attention(*block.attention, now, chunk, pass, cache.keys[depth], cache.values[depth]);
    add_branch(block.attention_output_norm, now);
    if (depth + 1 < cache.blocks.size()) run_mlp(block, now);
  }
  if (!detail::is_last_stage(model.pipeline)) {
    run_mlp(*cache.blocks.back(), now);
    send(now.residual, model.pipeline.rank() + 1, model.pipeline);
    return {};
  }
  // No key or value depends on the last MLP, so only the rows that give logits go through it.
  Activations last = now;
  if (chunk.last_rows.size() < chunk.ids.size()) {
    last = now.first_rows(std::ssize(chunk.last_rows));
    last.residual =
        now.residual.index_select(0, at::tensor(chunk.last_rows).to(now.residual.device()));
  } else {
    last.residual = now.residual.clone();
  }
  if (!chunk.last_rows.empty()) run_mlp(*cache.blocks.back(), last);
  return last.residual;
}

void check_decode_arguments(const CausalLMImpl& model, const CacheState& cache,
                            const TokenLists& new_tokens) {
  const auto refuse = [](const auto&... parts) { throw Error(c10::str("decode: ", parts...)); };
  if (cache.model != &model || cache.storage.residual.device() != model.norm->weight.device()) {
    refuse("the cache is another model's, or was made before this one moved to its device");
  }
  if (new_tokens.size() != cache.sequences.size()) {
    refuse("the cache has ", cache.sequences.size(), " sequences, but there are ",
           new_tokens.size(), " lists of tokens; give an empty list for a sequence that gets none");
  }
  for (size_t i = 0; i < new_tokens.size(); ++i) {
    const int64_t length = std::ssize(cache.sequences[i].tokens) + std::ssize(new_tokens[i]);
    if (length > cache.capacity) {
      refuse("sequence ", i, " would have ", length, " tokens, but the cache's capacity is ",
             cache.capacity);
    }
    for (const int64_t id : new_tokens[i]) {
      if (id < 0 || id >= model.config.vocabulary) {
        refuse("the token ", id, " is not in a vocabulary of ", model.config.vocabulary);
      }
    }
  }
}

/// Adds the tokens to the cache's sequences, and deals out those that have no keys yet.
std::vector<Chunk> append_in_chunks(const Config& config, CacheState& cache,
                                    const TokenLists& new_tokens) {
  const int64_t max_rows = cache.storage.residual.size(0);
  std::vector<Chunk> chunks;
  for (int64_t i = 0; i < std::ssize(new_tokens); ++i) {
    if (new_tokens[i].empty()) continue;
    auto& [tokens, was_long] = cache.sequences[i];
    const int64_t held = std::ssize(tokens);
    tokens.insert(tokens.end(), new_tokens[i].begin(), new_tokens[i].end());
    // With other rotary factors, all keys and values of the sequence are out of date.
    const bool is_long = detail::is_long(config.rope, std::ssize(tokens));
    const int64_t first = std::exchange(was_long, is_long) == is_long ? held : 0;
    for (int64_t position = first; position < std::ssize(tokens); ++position) {
      if (chunks.empty() || std::ssize(chunks.back().ids) == max_rows) chunks.emplace_back();
      Chunk& chunk = chunks.back();
      if (chunk.spans.empty() || position == first) chunk.spans.push_back({i, position, 0});
      ++chunk.spans.back().count;
      chunk.ids.push_back(tokens[position]);
      chunk.positions.push_back(position);
      chunk.is_long.push_back(is_long ? 1 : 0);
    }
    chunks.back().last_rows.push_back(std::ssize(chunks.back().ids) - 1);
  }
  return chunks;
}

}  // namespace

Tensor CausalLMImpl::decode(const TokenLists& new_tokens, KvCache& cache) const {
  return detail::from_last_stage(decode_on_last_stage(new_tokens, cache), pipeline);
}

Tensor CausalLMImpl::decode_on_last_stage(const TokenLists& new_tokens, KvCache& cache) const {
  CacheState& state = *cache.state_;
  check_decode_arguments(*this, state, new_tokens);
  const c10::NoGradGuard no_grad;
  const auto floats = state.storage.residual.options();
  std::vector<int64_t> active;
  for (int64_t i = 0; i < std::ssize(new_tokens); ++i) {
    if (!new_tokens[i].empty()) active.push_back(i);
  }
  std::vector<Tensor> parts;
  try {
    for (const Chunk& chunk : append_in_chunks(config, state, new_tokens)) {
      parts.push_back(run_chunk(*this, state, chunk));
    }
  } catch (...) {
    for (const int64_t i : active) cache.truncate(i, 0);  // their keys are partly written
    throw;
  }
  if (!detail::is_last_stage(pipeline)) return {};
  const Tensor logits = at::empty({std::ssize(active), head->weight.size(0)}, floats);
  if (!active.empty()) {
    const Tensor last = parts.size() == 1 ? parts[0] : at::cat(parts);
    normalize_with(*norm, last, last);
    inference::linear(logits, last, *head);
  }
  if (active.size() == new_tokens.size()) return capped(logits);
  return at::zeros({std::ssize(new_tokens), logits.size(1)}, floats)
      .index_copy_(0, at::tensor(active).to(floats.device()), capped(logits));
}

}  // namespace shardwise::models
