#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/flash_attention.h"
#include "layers/context/query_blocks.h"
#include "shardwise/layers/context_parallel.h"

namespace shardwise::detail {

/// The tensors of attention, or their gradients, as `[batch, heads, tokens, width]`.
struct Qkv {
  at::Tensor q, k, v;
};

/// Our own kernels, if they take these queries and are the fastest code here. Otherwise null.
const VectorKernels* attention_kernels_for(const at::Tensor& q);

/// Attention of one rank's queries over whole keys and values. It does not communicate, and it
/// records no gradient. Every tensor's last dimension must have the stride 1.
class LocalAttention {
 public:
  /// `own` are this rank's tensors, which hold the tokens that `tokens` gives it.
  LocalAttention(const Qkv& own, const Split& tokens, const AttentionOptions& options);

  /// Fills `out`, and `logsumexp` as `[batch, heads, queries]` if backward will need it.
  void forward(const Qkv& x, const at::Tensor& out, const at::Tensor& logsumexp) const;
  /// Adds to `grads`, which may be float32 for 16-bit tensors.
  void backward(const Qkv& x, const at::Tensor& out, const at::Tensor& logsumexp,
                const at::Tensor& out_grad, const Qkv& grads) const;

 private:
  FlashProblem problem_of(const Qkv& x, const at::Tensor& out, const at::Tensor& logsumexp,
                          int64_t sample, int64_t head, const QueryBlock& block) const;
  std::optional<at::Tensor> mask_of(const QueryBlock& block, const at::Tensor& q) const;
  at::Tensor stock_attention(const Qkv& x, const QueryBlock& block) const;

  AttentionOptions options_;
  const VectorKernels* kernels_;  // null if ATen does the work
  bool is_fused_;                 // whether ATen's fused kernel does
  std::vector<QueryBlock> blocks_;
};

}  // namespace shardwise::detail
