// Building and splitting the model, and its differentiable forward pass. decode.cpp has inference,
// and stages.cpp runs the same steps as a pipeline.

#include "shardwise/models/decoder.h"

#include "embedding_scale.h"
#include "rotary.h"
#include "shardwise/layers/fully_shard.h"
#include "shardwise/layers/parallelize.h"
#include "shardwise/layers/quantize.h"
#include "shardwise/parallel/losses.h"
#include "shardwise/parallel/primitives.h"
#include "shardwise/parallel/vocabulary.h"
#include "shardwise/training/recompute.h"
#include "token_checks.h"

namespace shardwise::models {
namespace {

using at::Tensor;

void check_config(const Config& config, const ModelOptions& options) {
  const auto require = [](bool holds, const char* remedy) {
    if (!holds) throw ConfigError(c10::str("CausalLM: ", remedy));
  };
  require(std::min({config.vocabulary, config.context, config.blocks, config.width, config.hidden,
                    config.heads, config.key_value_heads, config.head_width}) > 0,
          "give each size of the config as 1 or more");
  require(config.heads % config.key_value_heads == 0, "`key_value_heads` must divide `heads`");
  require(config.windows.empty() || (std::ssize(config.windows) == config.blocks &&
                                     std::ranges::min(config.windows) >= 0),
          "give `windows` a size of 0 or more for each block, or leave it empty");
  for (const auto& rope : {config.rope, config.window_rope}) {
    require(!rope || (rope->width > 0 && rope->width % 2 == 0 && rope->width <= config.head_width),
            "a rope's `width` must be even, and from 2 to `head_width`");
  }
  require(!config.window_rope || (config.rope && config.window_rope->type != RopeType::LongRope),
          "`window_rope` needs a `rope`, and cannot be LongRope");
  const at::ScalarType dtype = options.dtype;
  require(
      dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kDouble,
      "`dtype` must be float32, bfloat16, float16 or float64; for 8 bits, set `int8`");
}

Plan plan_for(const Config& config, const LocalHeads& heads, bool sequence_parallel) {
  PlanEntry qkv = {.pattern = "blocks.*.attention.qkv",
                   .style = "column",
                   .segments = {heads.queries_per_key, 1, 1}};
  if (const auto& features = heads.key_features) {
    qkv.segment_pieces = {config.heads, features->total(), features->total()};
  } else {
    qkv.pieces = config.key_value_heads;  // so that each query head stays with its keys
  }
  Plan plan = {{.pattern = "tokens", .style = "vocab"},
               qkv,
               {.pattern = "blocks.*.attention.out",
                .style = "row",
                .pieces = qkv.pieces.value_or(config.heads)},
               {.pattern = "blocks.*.mlp.up",
                .style = "column",
                .segments = std::vector<int64_t>(config.gated ? 2 : 0, 1)},
               {.pattern = "blocks.*.mlp.down", .style = "row"},
               {.pattern = "head", .style = "column"}};
  if (sequence_parallel) {
    for (PlanEntry& entry : plan) entry.sequence_dim = 1;
  }
  return plan;
}

}  // namespace

CausalLMImpl::CausalLMImpl(const Config& config, const ProcessGroupManager& groups,
                           const ModelOptions& options)
    : config(config),
      options(options),
      tensor(groups.tensor()),
      data(groups.data()),
      sequence(options.sequence_parallel ? tensor : Group()),
      pipeline(groups.pipeline()),
      end_block(config.blocks),
      groups_(groups) {
  check_config(config, options);
  tokens = register_module("tokens",
                           Embedding(torch::nn::EmbeddingOptions(config.vocabulary, config.width)
                                         .padding_idx(config.padding_id)));
  if (!config.rope) {
    positions = register_module(
        "positions", SharedWeights<Embedding>(Embedding(config.context, config.width), sequence));
  }
  drop = register_module("drop", Dropout(options.dropout));
  for (int64_t depth = 0; depth < config.blocks; ++depth) {
    blocks->push_back(Block(config, depth, tensor, sequence, options.dropout));
  }
  register_module("blocks", blocks);
  norm = register_module("norm", SharedWeights<Norm>(Norm(config, config.width), sequence));
  head = register_module(
      "head", Linear(torch::nn::LinearOptions(config.width, config.vocabulary).bias(false)));
  if (config.tied) head->tie_weight(tokens);
  const Plan plan = plan_for(config, LocalHeads(config, tensor), options.sequence_parallel);
  parallelize(*this, plan, groups);
  fully_shard(*this, groups);
  divide_into_stages();
  if (options.int8) {
    std::vector<std::string> patterns;
    for (const PlanEntry& entry : plan) patterns.push_back(entry.pattern);
    quantize(*this, patterns);
  }
  Module::to(options.dtype);
}

Tensor CausalLMImpl::capped(const Tensor& logits) const {
  return config.logit_cap ? (logits / *config.logit_cap).tanh() * *config.logit_cap : logits;
}

Tensor CausalLMImpl::forward(const Tensor& ids) {
  detail::check_ids(ids, config);
  if (pipeline.size() > 1) return evaluate_on_stages({{{ids}}});
  return capped(head(features(ids, {})));
}

Split CausalLMImpl::sequence_split(const Tensor& ids) const {
  return {1, Partition::even(ids.size(1), sequence.size()), sequence};
}

Tensor CausalLMImpl::embed(const Tensor& given_ids, Pass& pass) {
  const Tensor ids = given_ids.to(norm->weight.device());
  const int64_t length = ids.size(1);
  const Tensor places = at::arange(length, ids.options());
  Tensor x = tokens(ids);
  if (config.embedding_scale != 1) x = x * detail::embedding_scale(*this);
  if (config.rope) {
    const auto rotation = [&](const Rope& rope) {
      return detail::rotation_at(
          places, detail::frequencies_of(rope, detail::is_long(rope, length), ids.device()), rope);
    };
    pass.rotation = rotation(*config.rope);
    pass.window_rotation = config.window_rope ? rotation(*config.window_rope) : pass.rotation;
  } else {
    x = x + positions(split_to(places, 0, sequence));
  }
  return drop(x, pass.placement);
}

Tensor CausalLMImpl::run_block(int64_t depth, const Tensor& x, const Pass& pass) {
  const auto block = blocks->ptr<BlockImpl>(depth);
  return options.recompute ? recompute(block, x, pass) : block->forward(x, pass);
}

Tensor CausalLMImpl::features(const Tensor& ids, const Placement& batch) {
  Pass pass{{}, {}, batch};
  pass.placement.push_back(sequence_split(ids));
  Tensor x = embed(ids, pass);
  for (int64_t depth = 0; depth < static_cast<int64_t>(blocks->size()); ++depth)
    x = run_block(depth, x, pass);
  return norm(x);
}

Tensor CausalLMImpl::loss_sum(const Tensor& x, const Tensor& targets) {
  const Tensor wanted = targets.to(x.device());
  const auto summed = torch::nn::functional::CrossEntropyFuncOptions().reduction(torch::kSum);
  if (!config.logit_cap) return head->cross_entropy(x, wanted, summed);
  return vocab_parallel_cross_entropy(capped(head(x)), wanted, config.vocabulary, tensor, summed);
}

Tensor CausalLMImpl::loss(const Tensor& ids, const Tensor& targets) {
  const auto [sum, count] = local_loss(ids, targets);
  return mean(sum, count, data);
}

Tensor CausalLMImpl::loss(const Tensor& ids, const Tensor& targets, StepCount step) {
  return mean(local_loss(ids, targets).first, step, data);
}

std::pair<Tensor, Tensor> CausalLMImpl::local_loss(const Tensor& ids, const Tensor& targets) {
  detail::check_targets(ids, targets, config);
  const Placement batch = {{0, Partition::even(ids.size(0), data.size()), data}};
  const Tensor wanted = local_part(targets, batch);
  const Tensor sum = pipeline.size() > 1
                         ? loss_sum_on_stages(ids, targets)
                         : loss_sum(features(local_part(ids, batch), batch), wanted);
  return {sum, wanted.to(sum.device()).ne(detail::kNoTarget).sum()};
}

}  // namespace shardwise::models
