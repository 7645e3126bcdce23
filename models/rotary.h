#pragma once

#include "shardwise/models/decoder_block.h"

namespace shardwise::models::detail {

/// Whether a sequence of this length takes LongRope's long factors, at all of its positions.
inline bool is_long(const std::optional<Rope>& rope, int64_t length) {
  return rope && rope->type == RopeType::LongRope && length > rope->original_context;
}

/// The angle that each pair of features gains with each position. Like the angles, it is float32
/// for every model, as in transformers.
at::Tensor frequencies_of(const Rope& rope, bool takes_long_factors, c10::Device device);

/// `frequencies` is one row for all of `positions`, or one for each.
Rotation rotation_at(const at::Tensor& positions, const at::Tensor& frequencies, const Rope& rope);

/// Rotates the heads in the last dimension of `[batch, heads, tokens, width]`. It is
/// differentiable.
at::Tensor rotate(const at::Tensor& x, const Rotation& rotation);

}  // namespace shardwise::models::detail
