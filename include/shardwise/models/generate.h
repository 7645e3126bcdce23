#pragma once

#include <functional>
#include <unordered_set>

#include "shardwise/layers/fully_shard.h"
#include "shardwise/models/decoder.h"

namespace shardwise::models {

/// How tokens are chosen, by the rules of transformers and in its order: the repetition penalty,
/// the temperature, top-k, top-p and min-p. A filter keeps all tokens that tie at its cut-off.
struct Sampling {
  /// The most tokens to add to each prompt.
  int64_t max_new_tokens = 32;
  /// The logits are divided by it. 0 always takes the likeliest token, and allows no filter.
  double temperature = 0;
  /// Keeps this many of the likeliest tokens; 0 keeps all.
  int64_t top_k = 0;
  /// Keeps the fewest likeliest tokens whose probabilities add up to this.
  double top_p = 1;
  /// For a token that the sequence already has, a positive logit is divided by it, and a negative
  /// one multiplied.
  double repetition_penalty = 1;
  /// A draw depends only on this, the prompt and the position. Equal prompts in one call get
  /// different draws.
  uint64_t seed = 0;
  /// A sequence ends after any of these, or after one of the model's own end tokens.
  std::vector<int64_t> stops = {};
  /// Drops the tokens whose probability is below this share of the greatest.
  double min_p = 0;
  /// Goes on after the model's own end tokens.
  bool ignore_end_tokens = false;
};

/// Continues each prompt, and returns the new tokens, an end token included. A sequence also ends
/// when it has filled the model's context. All ranks pass the same arguments, and all get every
/// result and every call of `on_token`. Copies of the model share out the prompts.
///
///     auto replies = sw::models::generate(model, {{1, 5, 9}, {1, 7}}, {.max_new_tokens = 20});
std::vector<std::vector<int64_t>> generate(
    CausalLM& model, const std::vector<std::vector<int64_t>>& prompts,
    const Sampling& sampling = {},
    const std::function<void(int64_t prompt, int64_t token)>& on_token = {});

/// Why a prompt gets no more tokens.
enum class FinishReason {
  None,    ///< It is still running, or waiting for its turn.
  Stop,    ///< An end token, or a call of `Generation::stop`.
  Length,  ///< `max_new_tokens`, or a full cache.
};

/// `generate`, one step at a time and on your own cache. As many prompts run at once as the cache
/// has sequences, on each copy of the model, and the others wait for a free one. Where a sequence
/// of the cache already starts as its prompt does, as in a chat, those tokens are not computed
/// again.
class Generation {
 public:
  /// A token that `step` has chosen.
  struct NewToken {
    int64_t prompt;
    int64_t token;
  };

  /// Checks the arguments, and that all ranks passed the same. `cache` must outlive it. From
  /// `zero: 2` on, it holds a `GatheredWeights` until every prompt has finished.
  Generation(const CausalLM& model, KvCache& cache, std::vector<std::vector<int64_t>> prompts,
             Sampling sampling = {});

  /// Whether every prompt has finished.
  bool is_done() const { return unfinished_ == 0; }
  /// Chooses one token for each running prompt.
  std::vector<NewToken> step();
  /// Ends a prompt early. All ranks call it between the same two steps.
  void stop(int64_t prompt);
  /// The prompt's new tokens so far.
  const std::vector<int64_t>& tokens(int64_t prompt) const { return sequences_.at(prompt).tokens; }
  /// How many of the prompt's tokens this rank found in the cache, once it has started on it.
  int64_t cached_tokens(int64_t prompt) const { return sequences_.at(prompt).cached; }
  /// Whether, and why, the prompt has finished.
  FinishReason finish_reason(int64_t prompt) const { return sequences_.at(prompt).reason; }

 private:
  struct Sequence {
    std::vector<int64_t> prompt;
    uint64_t key;  // of its draws
    std::vector<int64_t> tokens = {};
    std::unordered_set<int64_t> seen = {};
    int64_t cached = 0;
    FinishReason reason = FinishReason::None;
  };
  static constexpr int64_t kFree = -1;

  void fill_free_slots();
  std::vector<int64_t> tokens_to_feed(Sequence& sequence, int64_t row);
  /// The next token in each slot.
  at::Tensor choose_tokens();
  void finish(Sequence& sequence, FinishReason reason);

  CausalLM model_;
  std::optional<GatheredWeights> gathered_;
  KvCache* cache_;
  Sampling sampling_;
  std::vector<Sequence> sequences_;
  std::vector<int64_t> slots_;  // slot s is row s / copies of the cache of copy s % copies
  int64_t next_waiting_ = 0;
  int64_t unfinished_ = 0;
};

}  // namespace shardwise::models
