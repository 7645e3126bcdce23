// Where our own matmul is the fastest, float32 goes to the kernels of flash_attention.h.
//
// Otherwise, on the CPU, ATen's fused kernel does the work. Its causal mask starts at the first
// key, so a stripe of queries takes two calls: the keys before it without a mask, and its own keys
// with one. The two results are merged by their logsumexps. Given the merged output and logsumexp,
// the kernel's backward gives each range of keys its exact gradients.
//
// Other devices, and values of another width than the keys, use the stock function with a mask on
// a limited number of queries. That returns no logsumexp, so backward runs it again.

#include "layers/context/local_attention.h"

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>

#include "launch/chosen_kernels.h"
#include "layers/cpu_operator.h"
#include "parallel/sharding/split.h"
#include "util/threads.h"

namespace shardwise::detail {
namespace {

using at::Tensor;

/// With more rows, a block spends more of its work on keys outside the window.
constexpr int64_t kWindowBlockRows = 256;
/// The stock function may hold all the scores of a block.
constexpr int64_t kMaxBlockScores = int64_t{1} << 26;

/// The keys of one call of the fused kernel.
struct KeyRange {
  int64_t first;
  int64_t count;
  bool causal;
};

std::vector<KeyRange> key_ranges(const QueryBlock& block) {
  if (block.kind != QueryBlock::kCausal) return {{block.first_key, block.keys, false}};
  const KeyRange own{block.queries.whole, block.queries.length, true};
  // The kernel ends the process if it gets no keys.
  return own.first == 0 ? std::vector{own} : std::vector<KeyRange>{{0, own.first, false}, own};
}

Tensor rows_of(const Tensor& x, const QueryBlock& block) {
  return x.narrow(2, block.queries.local, block.queries.length);
}

Qkv operands_of(const Qkv& x, const QueryBlock& block, int64_t first_key, int64_t keys) {
  return {rows_of(x.q, block), x.k.narrow(2, first_key, keys), x.v.narrow(2, first_key, keys)};
}

void add_gradients(const Qkv& sums, const Tensor& q, const Tensor& k, const Tensor& v) {
  sums.q.add_(q);
  sums.k.add_(k);
  sums.v.add_(v);
}

/// One head's rows, from `token` on.
StridedRows head_rows(const Tensor& x, int64_t sample, int64_t head, int64_t token = 0) {
  return {reinterpret_cast<float*>(kernel_bytes(x)) + sample * x.stride(0) + head * x.stride(1) +
              token * x.stride(2),
          x.stride(2)};
}

}  // namespace

const VectorKernels* attention_kernels_for(const Tensor& q) {
  const MatrixView rows{nullptr, Element::Float, kFlashQueries, 1};
  const MatmulProblem tile{kFlashQueries, kFlashQueries, kFlashQueries, rows, rows, rows, {}};
  const bool suits = q.scalar_type() == at::kFloat && is_plain_cpu_tensor(q) && !has_tangent(q) &&
                     chosen_kernels().route(tile) != MatmulRoute::Aten;
  return suits ? chosen_kernels().kernels() : nullptr;
}

LocalAttention::LocalAttention(const Qkv& own, const Split& tokens, const AttentionOptions& options)
    : options_(options),
      kernels_(attention_kernels_for(own.q)),
      is_fused_(kernels_ == nullptr && own.q.is_cpu() && own.k.size(3) == own.v.size(3)) {
  if (own.q.numel() == 0 || own.v.numel() == 0) return;
  const int64_t length = tokens.partition.total();
  const int64_t scores_in_a_row = own.q.size(0) * own.q.size(1) * length;
  const int64_t max_rows = kernels_ != nullptr ? kFlashQueries
                           : is_fused_         ? kWindowBlockRows
                                               : kMaxBlockScores / scores_in_a_row + 1;
  blocks_ = query_blocks(runs_of(tokens, tokens.group.rank()),
                         {length, options.causal, options.window, is_fused_, max_rows});
}

FlashProblem LocalAttention::problem_of(const Qkv& x, const Tensor& out, const Tensor& logsumexp,
                                        int64_t sample, int64_t head,
                                        const QueryBlock& block) const {
  const auto [position, first, queries] = block.queries;
  const int64_t key_head = head / (x.q.size(1) / x.k.size(1));
  const int64_t length = x.k.size(2);
  return {queries,
          position,
          block.first_key,
          block.keys,
          options_.causal,
          options_.window > 0 ? std::min(options_.window, length) : length,
          x.q.size(3),
          x.v.size(3),
          static_cast<float>(options_.scale.value_or(1 / std::sqrt(x.q.size(3)))),
          head_rows(x.q, sample, head, first),
          head_rows(out, sample, head, first),
          head_rows(x.k, sample, key_head),
          head_rows(x.v, sample, key_head),
          head_rows(logsumexp, sample, head, first).data};
}

std::optional<Tensor> LocalAttention::mask_of(const QueryBlock& block, const Tensor& q) const {
  if (block.kind != QueryBlock::kMasked) return std::nullopt;
  const int64_t own_key = block.queries.whole - block.first_key;  // of the first query
  const Tensor hidden = at::full({block.queries.length, block.keys}, -INFINITY, q.options());
  const Tensor later = hidden.triu(own_key + 1);
  return options_.window > 0 ? later.add_(hidden.tril_(own_key - options_.window)) : later;
}

Tensor LocalAttention::stock_attention(const Qkv& x, const QueryBlock& block) const {
  return at::scaled_dot_product_attention(x.q, x.k, x.v, mask_of(block, x.q), 0, false,
                                          options_.scale, /*enable_gqa=*/x.k.size(1) < x.q.size(1));
}

void LocalAttention::forward(const Qkv& x, const Tensor& out, const Tensor& logsumexp) const {
  if (kernels_ != nullptr) {
    const int64_t heads = x.q.size(1), all_heads = x.q.size(0) * heads;
    return run_on_threads(all_heads * std::ssize(blocks_), [&](int64_t task) {
      // Late blocks take longer, so they alternate with early ones.
      const size_t turn = task % blocks_.size(), head = task / blocks_.size();
      const QueryBlock& block = blocks_[turn % 2 == 0 ? turn / 2 : blocks_.size() - 1 - turn / 2];
      flash_forward(*kernels_, problem_of(x, out, logsumexp, head / heads, head % heads, block));
    });
  }
  for (const QueryBlock& block : blocks_) {
    if (!is_fused_) {
      rows_of(out, block)
          .copy_(stock_attention(operands_of(x, block, block.first_key, block.keys), block));
      continue;
    }
    Tensor mixed, total;
    for (const KeyRange& keys : key_ranges(block)) {
      const auto [q, k, v] = operands_of(x, block, keys.first, keys.count);
      const auto [part, part_total] = at::_scaled_dot_product_flash_attention_for_cpu(
          q, k, v, 0, keys.causal, mask_of(block, q), options_.scale);
      const auto wide = part_total.scalar_type();
      mixed = mixed.defined() ? mixed.to(wide).lerp_(part.to(wide),
                                                     (part_total - total).sigmoid_().unsqueeze(3))
                              : part;
      total = total.defined() ? at::logaddexp(total, part_total) : part_total;
    }
    rows_of(out, block).copy_(mixed);
    rows_of(logsumexp, block).copy_(total);
  }
}

void LocalAttention::backward(const Qkv& x, const Tensor& out, const Tensor& logsumexp,
                              const Tensor& out_grad, const Qkv& grads) const {
  if (kernels_ != nullptr) {
    // One thread adds to a key head's gradients, so the order of their sums is fixed.
    const int64_t key_heads = x.k.size(1), sharing = x.q.size(1) / key_heads;
    return run_on_threads(x.k.size(0) * key_heads, [&](int64_t task) {
      const int64_t sample = task / key_heads, key_head = task % key_heads;
      for (int64_t head = key_head * sharing; head < (key_head + 1) * sharing; ++head) {
        for (const QueryBlock& block : blocks_) {
          const int64_t first = block.queries.local;
          flash_backward(
              *kernels_, problem_of(x, out, logsumexp, sample, head, block),
              {head_rows(out_grad, sample, head, first), head_rows(grads.q, sample, head, first),
               head_rows(grads.k, sample, key_head), head_rows(grads.v, sample, key_head)});
        }
      }
    });
  }
  for (const QueryBlock& block : blocks_) {
    const Tensor upstream = rows_of(out_grad, block);
    for (const KeyRange& keys : key_ranges(block)) {
      const auto [q, k, v] = operands_of(x, block, keys.first, keys.count);
      const Qkv sums = operands_of(grads, block, keys.first, keys.count);
      if (is_fused_) {
        const auto [dq, dk, dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
            upstream, q, k, v, rows_of(out, block), rows_of(logsumexp, block), 0, keys.causal,
            mask_of(block, q), options_.scale);
        add_gradients(sums, dq, dk, dv);
        continue;
      }
      const Qkv leaves = {q.detach().requires_grad_(), k.detach().requires_grad_(),
                          v.detach().requires_grad_()};
      const auto found = [&] {
        const c10::AutoGradMode records(true);
        return torch::autograd::grad({stock_attention(leaves, block)},
                                     {leaves.q, leaves.k, leaves.v}, {upstream});
      }();
      add_gradients(sums, found[0], found[1], found[2]);
    }
  }
}

}  // namespace shardwise::detail
