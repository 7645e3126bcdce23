#pragma once

#include "shardwise/parallel/collectives.h"

namespace shardwise::models::detail {

inline bool is_last_stage(const Group& pipeline) { return pipeline.rank() + 1 == pipeline.size(); }

/// Gives every stage the last one's `x`. The others need not know its shape or dtype.
inline at::Tensor from_last_stage(const at::Tensor& x, const Group& pipeline) {
  if (!is_last_stage(pipeline)) return recv(pipeline.size() - 1, pipeline);
  for (int stage = 0; stage < pipeline.rank(); ++stage) send(x, stage, pipeline);
  return x;
}

}  // namespace shardwise::models::detail
