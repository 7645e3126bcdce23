#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/options/loss.h>

#include <tuple>

#include "shardwise/parallel/group.h"

/// Calls on logits of the shape `[..., this rank's part of the vocabulary]`, as a column layer
/// leaves them: divided as `Partition::even(vocabulary, group.size())`. None gathers the logits,
/// and all give every rank the same result.
namespace shardwise {

/// The stock cross entropy, with its `ignore_index`, `label_smoothing`, `weight` (for the whole
/// vocabulary) and `reduction`. `target` holds class indices, in the shape `[...]`, and is the same
/// on every rank of the group. 16-bit logits give a float32 loss.
at::Tensor vocab_parallel_cross_entropy(
    const at::Tensor& logits, const at::Tensor& target, int64_t vocabulary, const Group& group,
    const torch::nn::functional::CrossEntropyFuncOptions& options = {});

/// The index of the greatest logit, in the shape `[...]`. Of equal ones it is the first.
at::Tensor vocab_parallel_argmax(const at::Tensor& logits, int64_t vocabulary, const Group& group);

/// The `k` greatest logits, detached, and their indices, greatest first and equal ones by index.
std::tuple<at::Tensor, at::Tensor> vocab_parallel_topk(const at::Tensor& logits, int64_t k,
                                                       int64_t vocabulary, const Group& group);

/// An index drawn from the softmax of the `k` greatest logits over `temperature`, in the shape
/// `[...]`. All ranks draw from their default CPU generator, and the first rank's draw counts.
at::Tensor vocab_parallel_sample(const at::Tensor& logits, int64_t k, double temperature,
                                 int64_t vocabulary, const Group& group);

}  // namespace shardwise
