#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/parallel/group.h"

namespace shardwise {

/// The mean over all ranks' samples, tokens or tiles, from each rank's sum and count. Its value
/// and, after `sync_gradients`, its gradient equal those of a single process, whether `group` spans
/// `data`, model axes or both. A rank may have a count of 0.
///
///     auto loss = sw::mean(token_losses.sum(), token_losses.numel(), groups.data());
at::Tensor mean(const at::Tensor& local_sum, int64_t local_count, const Group& group);
/// The same, with the count in a tensor, such as `mask.sum()`. It does not synchronize with a GPU.
at::Tensor mean(const at::Tensor& local_sum, const at::Tensor& local_count, const Group& group);

/// The number of samples or tokens in one optimizer step, over all micro-batches and all ranks.
struct StepCount {
  int64_t count;  ///< 1 or more.
};

/// For gradient accumulation: this micro-batch's contribution to the mean over the whole step.
at::Tensor mean(const at::Tensor& local_sum, StepCount step, const Group& group);

/// The cosine similarity of every row of `a` with every row of `b`: `[..., n, d]` and `[..., m, d]`
/// give `[..., n, m]`. A vector counts as one row, and a row of zeros gives zeros. It does not
/// communicate; gather with `all_gather_with_grad` first.
at::Tensor cosine_similarity_matrix(const at::Tensor& a, const at::Tensor& b, double eps = 1e-8);

}  // namespace shardwise
