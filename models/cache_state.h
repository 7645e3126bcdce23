#pragma once

#include "shardwise/models/decoder.h"

namespace shardwise::models::detail {

/// The matrices of one pass over some tokens, with a row for each.
struct Activations {
  /// The first `count` rows of each.
  Activations first_rows(int64_t count) const;

  at::Tensor residual;
  at::Tensor normalized;
  at::Tensor branch;  // the output of attention, or of the MLP
  at::Tensor qkv;
  at::Tensor queries, own_keys, own_values;  // the three parts of `qkv`
  at::Tensor gathered;  // all heads' keys and values, if the ranks must gather them
  at::Tensor own_keys_gathered, own_values_gathered;  // where this rank's go in there
  at::Tensor keys, values;                            // those that its queries need
  at::Tensor attended;
  at::Tensor up;
  at::Tensor activated;
};

struct CacheState {
  /// A long prompt is decoded in passes of this many tokens, which bounds the activations.
  static constexpr int64_t kMaxRows = 256;

  CacheState(const CausalLMImpl& model, int64_t batch, int64_t capacity);

  struct Sequence {
    std::vector<int64_t> tokens;
    bool is_long = false;  // whether its keys were rotated with LongRope's long factors
  };

  const CausalLMImpl* model;
  std::vector<std::shared_ptr<const BlockImpl>> blocks;  // this stage's, cast once
  int64_t capacity;
  std::vector<Sequence> sequences;
  std::vector<at::Tensor> keys, values;  // for each block: [batch, heads, capacity, head width]
  at::Tensor frequencies;                // [2, pairs]: without and with the long factors
  at::Tensor window_frequencies;
  Activations storage;
  Activations latest;  // views of it, kept since the next pass most often has as many rows
};

}  // namespace shardwise::models::detail
