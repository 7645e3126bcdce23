#pragma once

#include "shardwise/layers/embedding.h"
#include "shardwise/layers/experts.h"

/// The steps of a decoder, for inference. They record no gradient, and write into matrices that the
/// caller keeps. A matrix has one row for each token, and may be a block of a wider one's columns.
/// The matrices of one call are all float32, or all float64, whatever the weights' dtype.
///
/// On float32 CPU matrices they go straight to Shardwise's kernels, past LibTorch's dispatcher.
/// ATen does `embed`, the exact GELU, the products for which a library is faster, and all other
/// matrices.
namespace shardwise::inference {

/// The table's rows for `ids`, which are the same on all ranks of its group.
void embed(const at::Tensor& out, at::IntArrayRef ids, const EmbeddingImpl& table);

/// A dense layer's output, this rank's shard of a column layer's, or a row layer's whole output for
/// this rank's shard of `x`. It does not use the layer's `sequence_dim`, `gather_output` or
/// `input_is_parallel`. `out` is contiguous, and does not overlap `x`.
void linear(const at::Tensor& out, const at::Tensor& x, const LinearBase& layer);
/// The same for one of this rank's experts, which are counted from 0.
void linear(const at::Tensor& out, const at::Tensor& x, const ExpertLinearImpl& layer,
            int64_t expert);

/// Options for `normalize`.
struct NormOptions {
  double epsilon = 1e-5;
  /// Subtract the mean, as LayerNorm does. RMSNorm does not.
  bool centers = false;
  /// It is added to the weight.
  double weight_offset = 0;
};

/// Normalizes each run of `weight.numel()` columns, such as each head. `bias` may be undefined, and
/// `out` may be `x`.
void normalize(const at::Tensor& out, const at::Tensor& x, const at::Tensor& weight,
               const at::Tensor& bias, const NormOptions& options);

/// The functions that `activate` has.
enum class Activation { Gelu, GeluTanh, Relu, Silu };

/// If `x` is twice as wide as `out`, this is the activation of its left half times its right half.
/// `out` may be `x`, or that left half.
void activate(const at::Tensor& out, const at::Tensor& x, Activation activation);

/// Rotary positions, in place. `cos` and `sin` are `[tokens, n]`. In each head, the features i and
/// n + i are turned by the angle i, and the features from 2n on stay as they are.
void rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, int64_t head_width);

/// Consecutive rows that continue one sequence.
struct Span {
  int64_t sequence;  ///< Its index in the cache.
  int64_t position;  ///< That of the first row.
  int64_t count;     ///< The number of rows.
};

/// Options for `attend`.
struct AttentionOptions {
  /// The factor of the scores.
  double scale = 1;
  /// The most keys that a token sees, its own included; 0 for no limit.
  int64_t window = 0;
  /// Query head h uses the key/value head `(first_query + h) / queries_per_key`.
  int64_t queries_per_key = 1;
  /// It is above 0 if another rank has the first queries of the first key/value head.
  int64_t first_query = 0;
};

/// Writes `keys` and `values` into their caches, and then computes causal attention. The caches
/// are contiguous `[sequences, key/value heads, capacity, head width]`, of any floating dtype.
void attend(const at::Tensor& out, const at::Tensor& queries, const at::Tensor& keys,
            const at::Tensor& values, const at::Tensor& key_cache, const at::Tensor& value_cache,
            at::ArrayRef<Span> spans, const AttentionOptions& options);

/// `out += x`.
void add(const at::Tensor& out, const at::Tensor& x);
/// `out = x`.
void copy(const at::Tensor& out, const at::Tensor& x);
/// `out = 0`.
void zero(const at::Tensor& out);

}  // namespace shardwise::inference
