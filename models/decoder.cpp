// Building and splitting the model, and its differentiable forward pass. decode.cpp has inference,
// and stages.cpp runs the same steps as a pipeline.

#include "shardwise/models/decoder.h"

#include "embedding_scale.h"
#include "model_groups.h"
#include "rotary.h"
#include "shardwise/layers/context_parallel.h"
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

double chosen_balancing_weight(const Experts& experts, const ModelOptions& options) {
  return options.balancing_weight.value_or(experts.balancing_weight);
}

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
  if (const auto& experts = config.experts) {
    require(experts->hidden > 0 && experts->per_token > 0 && experts->per_token <= experts->count,
            "give the experts a `hidden` of 1 or more, and a `per_token` from 1 to their `count`");
    const double weight = chosen_balancing_weight(*experts, options);
    require(weight >= 0 && std::isfinite(weight), "give a `balancing_weight` of 0 or more");
  }
  require(config.experts || (options.expert_group == "tensor" && !options.balancing_weight),
          "the model has no experts, so leave out the expert group and the balancing loss");
  const at::ScalarType dtype = options.dtype;
  require(
      dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kDouble,
      "`dtype` must be float32, bfloat16, float16 or float64; for 8 bits, set `int8`");
}

int64_t count_expert_blocks(const Config& config) {
  int64_t count = 0;
  for (int64_t depth = 0; depth < config.blocks; ++depth)
    count += config.has_experts(depth) ? 1 : 0;
  return count;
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
               {.pattern = "head", .style = "column"}};
  if (count_expert_blocks(config) < config.blocks) {
    plan.push_back({.pattern = "blocks.*.mlp.up",
                    .style = "column",
                    .segments = std::vector<int64_t>(config.gated ? 2 : 0, 1)});
    plan.push_back({.pattern = "blocks.*.mlp.down", .style = "row"});
  }
  if (sequence_parallel) {
    for (PlanEntry& entry : plan) entry.sequence_dim = 1;
  }
  return plan;
}

/// This rank's part of the last dimension.
Tensor own_tokens(const Tensor& whole, const Group& context) {
  if (context.size() == 1) return whole;
  return local_part(whole, {context_split(whole.size(-1), -1, context)});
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
      context(detail::context_group_of(options, groups)),
      groups_(groups) {
  check_config(config, options);
  const Group owners = detail::expert_group_of(options, context, groups);
  tokens = register_module("tokens",
                           Embedding(torch::nn::EmbeddingOptions(config.vocabulary, config.width)
                                         .padding_idx(config.padding_id)));
  if (!config.rope) {
    positions = register_module(
        "positions", SharedWeights<Embedding>(Embedding(config.context, config.width), sequence));
  }
  drop = register_module("drop", Dropout(options.dropout));
  for (int64_t depth = 0; depth < config.blocks; ++depth) {
    blocks->push_back(Block(config, depth, tensor, sequence, options.dropout, owners));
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
    if (count_expert_blocks(config) > 0)
      patterns.insert(patterns.end(), {"blocks.*.mixture.up", "blocks.*.mixture.down"});
    quantize(*this, patterns);
  }
  share_weights(*this, context);
  Module::to(options.dtype);
}

Tensor CausalLMImpl::capped(const Tensor& logits) const {
  return config.logit_cap ? (logits / *config.logit_cap).tanh() * *config.logit_cap : logits;
}

Tensor CausalLMImpl::forward(const Tensor& ids) {
  detail::check_ids(ids, config);
  if (pipeline.size() > 1) return evaluate_on_stages({{{ids}}});
  return logits(run_blocks(ids, {}, {}), ids.size(1));
}

double CausalLMImpl::balancing_weight() const {
  if (!is_training() || !config.experts) return 0;
  return chosen_balancing_weight(*config.experts, options);
}

Pass CausalLMImpl::start_pass(const Tensor& ids, const Tensor& targets) const {
  Pass pass;
  int64_t length = ids.size(1);
  if (context.size() > 1) {
    pass.context = context_split(length, 1, context);
    pass.placement.push_back(*pass.context);
    length = pass.context->partition.size(context.rank());
  }
  pass.placement.push_back({1, Partition::even(length, sequence.size()), sequence});
  if (targets.defined() && balancing_weight() > 0) {
    // What follows a row's last target is padding.
    const Tensor later_targets = targets.ne(detail::kNoTarget).flip(1).cumsum(1).flip(1);
    pass.counted = local_part(later_targets > 0, pass.placement).to(norm->weight.device());
  }
  return pass;
}

Tensor CausalLMImpl::embed(const Tensor& all_ids, Pass& pass) {
  const int64_t length = all_ids.size(1);
  const Tensor ids = own_tokens(all_ids.to(norm->weight.device()), context);
  const Tensor places = own_tokens(at::arange(length, ids.options()), context);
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

CausalLMImpl::Hidden CausalLMImpl::run_block(int64_t depth, const Hidden& in, const Pass& pass) {
  const auto run = [block = blocks->ptr<BlockImpl>(depth)](const Tensor& x, const Pass& shared) {
    return block->forward_with_usage(x, shared);
  };
  const auto [x, usage] = options.recompute ? recompute(run, in.x, pass) : run(in.x, pass);
  if (!usage.defined()) return {x, in.usage};
  return {x, in.usage.defined() ? in.usage + usage : usage};
}

CausalLMImpl::Hidden CausalLMImpl::run_blocks(const Tensor& ids, const Tensor& targets,
                                              const Placement& batch) {
  Pass pass = start_pass(ids, targets);
  pass.placement.insert(pass.placement.begin(), batch.begin(), batch.end());
  Hidden hidden{embed(ids, pass)};
  for (int64_t depth = 0; depth < static_cast<int64_t>(blocks->size()); ++depth)
    hidden = run_block(depth, hidden, pass);
  return hidden;
}

Tensor CausalLMImpl::logits(const Hidden& last, int64_t length) {
  Tensor own = capped(head(norm(last.x)));
  if (context.size() == 1) return own;
  const Split stripes = context_split(length, 0, context);
  const Tensor places = all_gather(local_part(at::arange(length), {stripes}), 0, context);
  return gather_from(own, 1, context, stripes.partition)
      .index_select(1, places.argsort().to(own.device()));
}

Tensor CausalLMImpl::loss_sum(const Hidden& last, const Tensor& targets) {
  const Tensor x = norm(last.x);
  const Tensor wanted = own_tokens(targets.to(x.device()), context);
  const auto summed = torch::nn::functional::CrossEntropyFuncOptions().reduction(torch::kSum);
  Tensor sum = config.logit_cap ? vocab_parallel_cross_entropy(capped(head(x)), wanted,
                                                               config.vocabulary, tensor, summed)
                                : head->cross_entropy(x, wanted, summed);
  if (last.usage.defined()) {
    // The sum will be divided by the number of targets.
    const Tensor count = all_reduce(targets.to(x.device()).ne(detail::kNoTarget).sum(), data);
    sum = sum + (balancing_loss(last.usage) * count * balancing_weight()).to(sum.dtype());
  }
  return reduce_from(sum, context);
}

// As in transformers, the blocks' tokens are pooled, as if one router had seen them all.
Tensor CausalLMImpl::balancing_loss(const Tensor& usage) const {
  const Tensor choices = all_reduce(all_reduce(all_reduce(usage[0], tensor), context), data);
  const Tensor pooled_tokens = (choices.sum() / config.experts->per_token).clamp_min(1);
  const Tensor part = (choices * usage[1]).sum() * config.experts->count / pooled_tokens.square();
  return reduce_from(part, tensor);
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
                         : loss_sum(run_blocks(local_part(ids, batch), wanted, batch), wanted);
  return {sum, wanted.to(sum.device()).ne(detail::kNoTarget).sum()};
}

}  // namespace shardwise::models
