#pragma once

#include <ATen/core/Tensor.h>

// How `recompute` notices that the second run of a function went otherwise than the first.
namespace shardwise::detail {

/// Some values of an output.
at::Tensor sample_of(const at::Tensor& output);

/// Call it during a backward pass. It calls `reject_second_run` if the samples differ by more than
/// rounding. On a GPU that happens when the pass ends, so that the host waits only once.
void compare_samples(const at::Tensor& first, const at::Tensor& second);

[[noreturn]] void reject_second_run();

}  // namespace shardwise::detail
