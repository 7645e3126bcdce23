#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/errors.h"
#include "shardwise/models/config.h"

namespace shardwise::models::detail {

/// A target that leaves its position out of the loss.
constexpr int64_t kNoTarget = -100;

inline void check_ids(const at::Tensor& ids, const Config& config) {
  if (!ids.defined() || ids.dim() != 2) throw Error("CausalLM: give the ids as [batch, length]");
  if (ids.size(1) <= config.context) return;
  throw Error(c10::str(ids.size(1), " tokens are more than the model's context of ", config.context,
                       "; give fewer"));
}

inline void check_targets(const at::Tensor& ids, const at::Tensor& targets, const Config& config) {
  check_ids(ids, config);
  if (targets.defined() && targets.sizes() == ids.sizes()) return;
  throw Error(c10::str("CausalLM: give one target for each of the ", ids.sizes(), " ids"));
}

}  // namespace shardwise::models::detail
