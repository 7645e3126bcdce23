#pragma once

#include <random>

#include <shardwise/models/causal_lm.h>

#include "support/ranks.h"

namespace models = sw::models;
using Ids = std::vector<int64_t>;

/// Like Llama, with 3 key/value heads and sizes that no rank count divides.
inline models::Config tiny_llama() {
  return {.family = "llama",
          .vocabulary = 53,
          .context = 300,
          .blocks = 2,
          .width = 14,
          .hidden = 19,
          .heads = 9,
          .key_value_heads = 3,
          .head_width = 4,
          .activation = "silu",
          .gated = true,
          .norm = models::NormType::Rms,
          .tied = false,
          .rope = models::Rope{.width = 4}};
}

inline models::Experts some_experts(std::mt19937& random) {
  const auto count = 2 + static_cast<int64_t>(random() % 4);
  models::Experts experts{count, 2 + static_cast<int64_t>(random() % (count - 1)), 6,
                          random() % 2 == 0};
  if (random() % 2 == 0) experts.dense_blocks = {static_cast<int64_t>(random() % 2)};
  if (random() % 2 == 0) experts.balancing_weight = 0.3;
  return experts;
}

/// Each of the decoder's switches, drawn at random.
inline models::Config random_config(std::mt19937& random) {
  const auto coin = [&] { return random() % 2 == 0; };
  models::Config config = tiny_llama();
  config.key_value_heads = 1 + static_cast<int64_t>(random() % 3);
  config.heads = config.key_value_heads * (1 + static_cast<int64_t>(random() % 3));
  config.activation = std::array{"silu", "gelu", "gelu_new", "relu"}[random() % 4];
  config.norm = static_cast<models::NormType>(random() % 3);
  for (bool* flag :
       {&config.gated, &config.head_norms, &config.output_norms, &config.tied, &config.qkv_bias,
        &config.out_bias, &config.mlp_bias, &config.scale_by_depth}) {
    *flag = coin();
  }
  if (coin()) config.embedding_scale = 0.7;
  if (coin()) config.logit_cap = 3;
  if (coin()) config.windows = {3, 0};
  if (coin()) config.window_rope = {.width = 2, .theta = 50};
  if (random() % 4 == 0) config.rope = config.window_rope = std::nullopt;
  if (random() % 3 == 0) config.experts = some_experts(random);
  return config;
}

/// The same weights on every layout, with no norm left at its neutral values.
inline models::CausalLM seeded_model(const models::Config& config,
                                     const sw::ProcessGroupManager& groups,
                                     const models::ModelOptions& options = {}) {
  torch::manual_seed(3);
  models::CausalLM model(config, groups, options);
  sw::initialize(model, [](const std::string& name, const Tensor& whole) {
    if (name.find("norm") != std::string::npos) whole.add_(torch::randn(whole.sizes()) / 4);
  });
  model->to(groups.device());
  return model;
}

inline sw::ProcessGroupManager all_tensor_ranks() {
  return sw::ProcessGroupManager(test_layout("{tensor: auto}"));
}

inline sw::ProcessGroupManager one_process() {
  return sw::ProcessGroupManager::alone({}, shared_groups().device());
}

inline Ids some_ids(int64_t count, int64_t seed) {
  Ids ids(count);
  for (int64_t i = 0; i < count; ++i) ids[i] = (7 * i * i + 3 * i + 11 * seed) % 53;
  return ids;
}

/// The logits after the last of `ids`, by the ordinary forward pass.
inline Tensor last_logits(models::CausalLM& model, const Ids& ids) {
  const torch::NoGradGuard no_grad;
  return model(torch::tensor(ids).unsqueeze(0))[0][-1];
}
