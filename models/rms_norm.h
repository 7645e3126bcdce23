#pragma once

#include "shardwise/layers/inference.h"

namespace shardwise::models::detail {

/// RMSNorm over the last dimension. It is differentiable.
at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight,
                    const inference::NormOptions& options);

}  // namespace shardwise::models::detail
