#pragma once

#include "shardwise/layers/inference.h"

namespace shardwise::models::detail {

/// Throws `ConfigError` if `Config::activation` has no such name.
inference::Activation activation_named(const std::string& name);

/// What lies between an MLP's two layers. If it is `gated`, that is the activation of the first
/// half of the features, times the second half.
at::Tensor activate(const at::Tensor& x, inference::Activation activation, bool gated);

}  // namespace shardwise::models::detail
