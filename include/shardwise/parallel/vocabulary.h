#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/options/loss.h>

#include <tuple>

#include "shardwise/parallel/group.h"

/// Functions of logits that are split along the vocabulary, as a column layer's output is. Their
/// shape is `[..., this rank's shard]`, divided as `Partition::even(vocabulary, group.size())`. No
/// function gathers the logits, and each gives every rank the same result.
namespace shardwise {

/// The stock cross entropy, with its `ignore_index`, `label_smoothing`, `weight` (for the whole
/// vocabulary) and `reduction`. `target` holds class indices, in the shape `[...]`, and is the same
/// on every rank of the group. 16-bit logits give a float32 loss.
at::Tensor vocab_parallel_cross_entropy(
    const at::Tensor& logits, const at::Tensor& target, int64_t vocabulary, const Group& group,
    const torch::nn::functional::CrossEntropyFuncOptions& options = {});

/// The index of the greatest logit, in the shape `[...]`. The lowest index wins a tie.
at::Tensor vocab_parallel_argmax(const at::Tensor& logits, int64_t vocabulary, const Group& group);

/// The `k` greatest logits, detached, and their indices, in descending order. Ties go by index.
std::tuple<at::Tensor, at::Tensor> vocab_parallel_topk(const at::Tensor& logits, int64_t k,
                                                       int64_t vocabulary, const Group& group);

/// Top-k sampling: an index drawn from the softmax of the `k` greatest logits divided by
/// `temperature`, in the shape `[...]`. Every rank draws from its default CPU generator, and all
/// return the first rank's draw.
at::Tensor vocab_parallel_sample(const at::Tensor& logits, int64_t k, double temperature,
                                 int64_t vocabulary, const Group& group);

}  // namespace shardwise
