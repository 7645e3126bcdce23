#include "shardwise/models/decoder_block.h"

#include <ATen/ATen.h>

#include "activation.h"
#include "rms_norm.h"
#include "rotary.h"
#include "shardwise/layers/context_parallel.h"
#include "shardwise/parallel/primitives.h"

namespace shardwise::models {
namespace {

using at::Tensor;

Linear dense_linear(int64_t in, int64_t out, bool bias) {
  return Linear(torch::nn::LinearOptions(in, out).bias(bias));
}

SharedWeights<Norm> shared_norm(const Config& config, int64_t width, const Group& group) {
  return SharedWeights<Norm>(Norm(config, width), group);
}

}  // namespace

NormImpl::NormImpl(const Config& config, int64_t width)
    : options{config.norm_epsilon, config.norm == NormType::Layer,
              config.norm == NormType::RmsPlusOne ? 1.0 : 0.0},
      weight(register_parameter("weight", torch::full({width}, 1 - options.weight_offset))) {
  if (options.centers) bias = register_parameter("bias", torch::zeros(width));
}

Tensor NormImpl::forward(const Tensor& x) const {
  if (options.centers) return at::layer_norm(x, weight.sizes(), weight, bias, options.epsilon);
  return detail::rms_norm(x, weight, options);
}

LocalHeads::LocalHeads(const Config& config, const Group& tensor)
    : queries_per_key(config.heads / config.key_value_heads) {
  const int64_t features = config.key_value_heads * config.head_width;
  if (queries_per_key > 1 && config.key_value_heads % tensor.size() != 0) {
    key_features = Partition::even(features, tensor.size());
  }
  const Partition all = Partition::even(config.heads, tensor.size(),
                                        key_features ? config.heads : config.key_value_heads);
  first_query = all.offset(tensor.rank());
  queries = all.size(tensor.rank());
  first_key = first_query / queries_per_key;
  keys = queries == 0 ? 0 : (first_query + queries - 1) / queries_per_key + 1 - first_key;
  projected = key_features ? key_features->size(tensor.rank()) : keys * config.head_width;
}

AttentionImpl::AttentionImpl(const Config& config, int64_t depth, const Group& tensor)
    : heads(config, tensor),
      head_width(config.head_width),
      window(config.windows.empty() ? 0 : config.windows.at(depth)),
      scale(config.attention_scale.value_or(1 / std::sqrt(head_width)) /
            static_cast<double>(config.scale_by_depth ? depth + 1 : 1)),
      qkv(register_module(
          "qkv",
          dense_linear(config.width, (config.heads + 2 * config.key_value_heads) * head_width,
                       config.qkv_bias))),
      out(register_module("out",
                          dense_linear(config.heads * head_width, config.width, config.out_bias))) {
  if (!config.head_norms) return;
  // All heads share these weights, so their gradients are summed over the ranks.
  query_norm = register_module("query_norm", shared_norm(config, head_width, tensor));
  key_norm = register_module("key_norm", shared_norm(config, head_width, tensor));
}

Tensor AttentionImpl::forward(const Tensor& x, const Pass& pass) {
  auto parts =
      qkv(x).split_with_sizes({heads.queries * head_width, heads.projected, heads.projected}, 2);
  if (heads.key_features) {
    const Tensor both =
        all_gather_with_grad(at::stack({parts[1], parts[2]}), 3, qkv->group(), heads.key_features)
            .narrow(3, heads.first_key * head_width, heads.keys * head_width);
    parts = {parts[0], both[0], both[1]};
  }
  for (Tensor& part : parts) {  // to [batch, heads, length, head width]
    part = part.unflatten(2, {part.size(2) / head_width, head_width}).transpose(1, 2);
  }
  const Rotation& rotation = window > 0 ? pass.window_rotation : pass.rotation;
  const Tensor queries = detail::rotate(query_norm ? query_norm(parts[0]) : parts[0], rotation);
  Tensor keys = detail::rotate(key_norm ? key_norm(parts[1]) : parts[1], rotation);
  Tensor values = parts[2];
  // A rank without heads or samples attends to nothing, but its backward must reach every call.
  if (queries.numel() == 0 && !pass.context) {
    return out((queries + keys.sum() + values.sum()).transpose(1, 2).flatten(2));
  }

  const auto indices = queries.options().dtype(at::kLong);
  if (heads.keys > 1 && heads.queries != heads.keys * heads.queries_per_key) {
    const Tensor own = at::arange(heads.first_query, heads.first_query + heads.queries, indices);
    const Tensor needed = own.div(heads.queries_per_key, "floor") - heads.first_key;
    keys = keys.index_select(1, needed);
    values = values.index_select(1, needed);
  }
  if (pass.context) {
    const Tensor mixed =
        context_parallel_attention(queries, keys, values, *pass.context, {true, scale, window});
    return out(mixed.transpose(1, 2).flatten(2));
  }
  const int64_t length = queries.size(2);
  std::optional<Tensor> mask;
  if (window > 0 && window < length) {
    mask = at::ones({length, length}, indices.dtype(at::kBool)).tril().triu(1 - window);
  }
  const Tensor mixed =
      at::scaled_dot_product_attention(queries, keys, values, mask, 0, /*is_causal=*/!mask, scale,
                                       /*enable_gqa=*/keys.size(1) < heads.queries);
  return out(mixed.transpose(1, 2).flatten(2));
}

MlpImpl::MlpImpl(const Config& config)
    : gated(config.gated),
      activation(detail::activation_named(config.activation)),
      up(register_module(
          "up", dense_linear(config.width, (gated ? 2 : 1) * config.hidden, config.mlp_bias))),
      down(register_module("down", dense_linear(config.hidden, config.width, config.mlp_bias))) {}

Tensor MlpImpl::forward(const Tensor& x) {
  return down(detail::activate(up(x), activation, gated));
}

BlockImpl::BlockImpl(const Config& config, int64_t depth, const Group& tensor,
                     const Group& sequence, double dropout, const std::optional<Group>& owners)
    : attention_norm(
          register_module("attention_norm", shared_norm(config, config.width, sequence))),
      attention(register_module("attention", Attention(config, depth, tensor))),
      mlp_norm(register_module("mlp_norm", shared_norm(config, config.width, sequence))) {
  if (config.has_experts(depth)) {
    mixture = register_module("mixture", Mixture(config, owners.value_or(tensor),
                                                 sequence.size() > 1 ? Group() : tensor));
    share_weights(mixture, tensor);
  } else {
    mlp = register_module("mlp", Mlp(config));
  }
  drop = register_module("drop", Dropout(dropout));
  if (!config.output_norms) return;
  attention_output_norm =
      register_module("attention_output_norm", shared_norm(config, config.width, sequence));
  mlp_output_norm = register_module("mlp_output_norm", shared_norm(config, config.width, sequence));
}

std::pair<Tensor, Tensor> BlockImpl::forward_with_usage(const Tensor& x, const Pass& pass) {
  const auto finish = [&](const Tensor& branch, SharedWeights<Norm>& norm) {
    return drop(norm ? norm(branch) : branch, pass.placement);
  };
  const Tensor y = x + finish(attention(attention_norm(x), pass), attention_output_norm);
  const auto [branch, usage] =
      mixture ? mixture(mlp_norm(y), pass.counted) : std::pair(mlp(mlp_norm(y)), Tensor());
  return {y + finish(branch, mlp_output_norm), usage};
}

}  // namespace shardwise::models
