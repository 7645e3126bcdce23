#include "shardwise/models/generate.h"

#include <ATen/ATen.h>

#include <bit>
#include <map>
#include <numeric>

#include "sampling.h"
#include "shardwise/errors.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise::models {
namespace {

using detail::mix;

uint64_t mix_all(uint64_t key, const std::vector<int64_t>& values) {
  return std::accumulate(values.begin(), values.end(), mix(key, values.size()), mix);
}

void check_prompt(const std::vector<int64_t>& prompt, size_t index, const Config& config,
                  int64_t capacity) {
  const auto refuse = [&](const auto&... parts) {
    throw Error(c10::str("generate: prompt ", index, parts...));
  };
  if (prompt.empty()) refuse(" is empty; give at least one token");
  if (std::ssize(prompt) > capacity) {
    refuse("'s ", prompt.size(), " tokens are more than ",
           capacity == config.context ? "the model's context of " : "the cache's capacity of ",
           capacity, "; give fewer");
  }
  for (const int64_t id : prompt) {
    if (id < 0 || id >= config.vocabulary)
      refuse(" has the token ", id, ", which is not in a vocabulary of ", config.vocabulary);
  }
}

/// Ranks with different prompts of equal lengths would make the same calls, and mix their sums.
void check_same_request(const CausalLMImpl& model, const KvCache& cache,
                        const std::vector<std::vector<int64_t>>& prompts,
                        const Sampling& sampling) {
  uint64_t hash = mix_all(sampling.seed, {cache.batch(), cache.capacity(), sampling.max_new_tokens,
                                          sampling.top_k, sampling.ignore_end_tokens ? 1 : 0});
  for (const double value :
       {sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty}) {
    hash = mix(hash, std::bit_cast<uint64_t>(value));
  }
  hash = std::accumulate(prompts.begin(), prompts.end(), mix_all(hash, sampling.stops), mix_all);
  at::Tensor all = at::full({1}, std::bit_cast<int64_t>(hash), at::kLong);
  for (const Group& group : {model.tensor, model.pipeline, model.data})
    all = all_gather(all, 0, group);
  if (all.eq(all[0]).all().item<bool>()) return;
  throw MismatchError(
      "generate: the ranks passed different prompts, settings or sizes of cache. Pass all prompts "
      "on every rank; the copies of the model share them out.");
}

}  // namespace

Generation::Generation(const CausalLM& model, KvCache& cache,
                       std::vector<std::vector<int64_t>> prompts, Sampling sampling)
    : model_(model),
      cache_(&cache),
      sampling_(std::move(sampling)),
      slots_(cache.batch() * model->data.size(), kFree),
      unfinished_(std::ssize(prompts)) {
  check_same_request(*model, cache, prompts, sampling_);
  detail::check_sampling(sampling_);
  if (!sampling_.ignore_end_tokens) {
    const auto& ends = model->config.end_tokens;
    sampling_.stops.insert(sampling_.stops.end(), ends.begin(), ends.end());
  }
  std::map<uint64_t, uint64_t> copies;  // how often each prompt has come so far
  for (auto& prompt : prompts) {
    check_prompt(prompt, sequences_.size(), model->config, cache.capacity());
    const uint64_t key = mix_all(mix(0, sampling_.seed), prompt);
    sequences_.push_back({std::move(prompt), mix(key, copies[key]++)});
    if (sampling_.max_new_tokens == 0) finish(sequences_.back(), FinishReason::Length);
  }
  if (!is_done()) gathered_.emplace(model_);
}

void Generation::finish(Sequence& sequence, FinishReason reason) {
  if (sequence.reason != FinishReason::None) return;
  sequence.reason = reason;
  sequence.seen.clear();
  if (--unfinished_ == 0) gathered_.reset();
}

void Generation::stop(int64_t prompt) { finish(sequences_.at(prompt), FinishReason::Stop); }

void Generation::fill_free_slots() {
  const auto is_finished = [&](int64_t prompt) {
    return sequences_[prompt].reason != FinishReason::None;
  };
  for (int64_t& prompt : slots_) {
    if (prompt != kFree && !is_finished(prompt)) continue;
    while (next_waiting_ < std::ssize(sequences_) && is_finished(next_waiting_)) ++next_waiting_;
    prompt = next_waiting_ < std::ssize(sequences_) ? next_waiting_++ : kFree;
  }
}

std::vector<int64_t> Generation::tokens_to_feed(Sequence& sequence, int64_t row) {
  const bool penalizes = sampling_.repetition_penalty != 1;
  if (!sequence.tokens.empty()) {
    if (penalizes) sequence.seen.insert(sequence.tokens.back());
    return {sequence.tokens.back()};
  }
  const std::vector<int64_t>& prompt = sequence.prompt;
  if (penalizes) sequence.seen.insert(prompt.begin(), prompt.end());
  // The last token is always fed, since the cache does not keep its logits.
  const std::vector<int64_t>& held = cache_->tokens(row);
  const auto fresh =
      std::mismatch(prompt.begin(), prompt.end() - 1, held.begin(), held.end()).first;
  sequence.cached = fresh - prompt.begin();
  cache_->truncate(row, sequence.cached);
  return {fresh, prompt.end()};
}

at::Tensor Generation::choose_tokens() {
  const Group& data = model_->data;
  const auto slot_of = [&](int64_t row) { return row * data.size() + data.rank(); };
  std::vector<std::vector<int64_t>> fed(cache_->batch());
  std::vector<int64_t> rows;
  for (int64_t row = 0; row < cache_->batch(); ++row) {
    if (slots_[slot_of(row)] == kFree) continue;
    fed[row] = tokens_to_feed(sequences_[slots_[slot_of(row)]], row);
    rows.push_back(row);
  }
  const Group& pipeline = model_->pipeline;
  const at::Tensor chosen = at::zeros({std::ssize(slots_)}, at::kLong);
  at::Tensor logits = model_->decode_on_last_stage(fed, *cache_);
  if (!logits.defined()) return broadcast_(chosen, pipeline.size() - 1, pipeline);
  logits = logits.to(at::kCPU, at::kFloat);
  std::vector<detail::Draw> draws;
  for (const int64_t row : rows) {
    const Sequence& sequence = sequences_[slots_[slot_of(row)]];
    draws.push_back({logits.data_ptr<float>() + row * logits.size(1),
                     mix(sequence.key, sequence.tokens.size()), &sequence.seen});
  }
  const auto tokens = detail::sample(draws, sampling_, model_->head->partition(), model_->tensor);
  for (size_t i = 0; i < rows.size(); ++i) chosen.data_ptr<int64_t>()[slot_of(rows[i])] = tokens[i];
  if (data.size() > 1) all_reduce_(chosen, data);
  return pipeline.size() > 1 ? broadcast_(chosen, pipeline.size() - 1, pipeline) : chosen;
}

std::vector<Generation::NewToken> Generation::step() {
  if (is_done()) return {};
  fill_free_slots();
  const at::Tensor chosen = choose_tokens();
  std::vector<NewToken> news;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    if (slots_[slot] == kFree) continue;
    const int64_t token = chosen.const_data_ptr<int64_t>()[slot];
    if (token == detail::kNoToken) {
      throw Error(c10::str("generate: the logits for prompt ", slots_[slot], " are not finite. ",
                           "The weights have a NaN, or the model overflows in its dtype."));
    }
    Sequence& sequence = sequences_[slots_[slot]];
    sequence.tokens.push_back(token);
    news.push_back({slots_[slot], token});
    const int64_t count = std::ssize(sequence.tokens);
    if (std::ranges::count(sampling_.stops, token) > 0) {
      finish(sequence, FinishReason::Stop);
    } else if (count == sampling_.max_new_tokens ||
               std::ssize(sequence.prompt) + count > cache_->capacity()) {
      finish(sequence, FinishReason::Length);
    }
  }
  return news;
}

std::vector<std::vector<int64_t>> generate(CausalLM& model,
                                           const std::vector<std::vector<int64_t>>& prompts,
                                           const Sampling& sampling,
                                           const std::function<void(int64_t, int64_t)>& on_token) {
  // A larger batch gains little speed on a CPU, and the cache grows with it.
  constexpr int64_t kMaxBatch = 16;
  const int64_t context = model->config.context;
  int64_t longest = 0;
  for (const auto& prompt : prompts) longest = std::max(longest, std::ssize(prompt));
  const int64_t copies = model->data.size();
  KvCache cache = model->make_cache(
      std::clamp<int64_t>((std::ssize(prompts) + copies - 1) / copies, 1, kMaxBatch),
      std::clamp<int64_t>(longest + std::clamp<int64_t>(sampling.max_new_tokens, 0, context), 1,
                          context));
  Generation generation(model, cache, prompts, sampling);
  while (!generation.is_done()) {
    for (const auto& [prompt, token] : generation.step()) {
      if (on_token) on_token(prompt, token);
    }
  }
  std::vector<std::vector<int64_t>> results(prompts.size());
  for (int64_t i = 0; i < std::ssize(prompts); ++i) results[i] = generation.tokens(i);
  return results;
}

}  // namespace shardwise::models
