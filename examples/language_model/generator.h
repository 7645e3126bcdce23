#pragma once

#include "stream.h"

namespace lm {

/// Generates for the program. Where the library stops at the end of the model's context, this
/// starts again from the latest half of it.
///
/// On a stream it first sends the model's `context` and the `results` of the earlier tasks. It then
/// answers requests until the stream closes. A request has `prompts` and `stops` as token ids. It
/// may have `new_tokens`, and a `capacity` for a cache that later requests can go on from.
///
///     {"tokens": [[prompt, token], ...]}   is sent after each step
///     {"done": statistics}                 is sent after the last
///     {"stop": prompt}                     may be received meanwhile, and ends that prompt
class Generator {
 public:
  Generator(Model& model, const Settings& settings)
      : model_(model), settings_(settings), gathered_(model) {}

  /// The new tokens of each prompt. `stream` may be null.
  std::vector<std::vector<int64_t>> answer(const nlohmann::json& request, Stream* stream);
  void serve(Stream& stream, const nlohmann::json& earlier_results);

 private:
  struct Reply;
  void make_room(const std::vector<Reply>& replies, int64_t least_capacity);
  void run_round(std::vector<Reply>& replies, sw::models::Sampling sampling, Stream* stream);

  Model& model_;
  const Settings& settings_;
  sw::GatheredWeights gathered_;  // once, for all requests
  std::optional<sw::models::KvCache> cache_;
  // Until a prompt's first token, and after it.
  int64_t prompt_tokens_ = 0, later_tokens_ = 0;
  double prompt_seconds_ = 0, later_seconds_ = 0;
};

}  // namespace lm
