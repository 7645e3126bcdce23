#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/layers/placement.h"

// A parameter made under `SkipInit` has a NaN as its first value, and nothing else written. That
// mark survives `to` and `clone`, and goes however the parameter is filled.
namespace shardwise::detail {

void mark_unfilled(const at::Tensor& parameter);
bool is_unfilled(const at::Tensor& parameter);
/// Throws `InvalidArgument` if the mark is there.
void require_filled(const at::Tensor& parameter);

/// Cuts a whole parameter down to this rank's part, in place. An unfilled one stays so, and one
/// that was already cut, through a tie, is left alone.
void shrink_to_part(const at::Tensor& parameter, const Split& split);

}  // namespace shardwise::detail
