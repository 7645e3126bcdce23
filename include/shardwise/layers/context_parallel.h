#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "shardwise/layers/placement.h"

/// Context parallelism: the ranks of a group hold different tokens of each sequence.
namespace shardwise {

/// Divides `length` tokens along `dim` so that causal attention gives all ranks the same work. Each
/// rank gets an early stripe and a late one: 8 tokens on 2 ranks are [0, 1, 6, 7] and [2, 3, 4, 5].
/// Any length works, and the ranks' shares differ by at most one token.
///
///     sw::Split tokens = sw::context_split(length, 1, group);
///     auto own_ids = sw::local_part(ids, {tokens});
Split context_split(int64_t length, int64_t dim, const Group& group);

/// Options for `context_parallel_attention`.
struct AttentionOptions {
  /// A token sees only itself and the tokens before it.
  bool causal = true;
  /// The factor of the scores. Unset, it is 1 / sqrt(width).
  std::optional<double> scale = {};
  /// A sliding window for causal attention: the most keys that a token sees, its own included. 0
  /// means no limit.
  int64_t window = 0;
};

/// This rank's tokens of `scaled_dot_product_attention` over the whole sequences. The tensors are
/// `[batch, heads, this rank's tokens, width]`, and `k` and `v` may have fewer heads, as in
/// grouped-query attention. `tokens` says which tokens each rank has; its `dim` is not used.
///
/// All ranks of its group call it, even one without tokens. It all-gathers the keys and values, and
/// again in backward, so that it need not keep them. It has no second derivative.
at::Tensor context_parallel_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                      const Split& tokens, const AttentionOptions& options = {});

}  // namespace shardwise
