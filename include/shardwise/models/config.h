#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace shardwise::models {

/// How a model stretches its rotary frequencies for long texts, by transformers' `rope_type`.
enum class RopeType { Default, Linear, Llama3, Yarn, LongRope };

/// Rotary positions (RoPE).
struct Rope {
  /// The features of each head that are turned. It is even.
  int64_t width = 0;
  double theta = 10000;
  RopeType type = RopeType::Default;
  /// Linear, Llama3 and Yarn: the most by which a frequency is divided.
  double factor = 1;
  /// Llama3, Yarn and LongRope: the context before it was stretched.
  int64_t original_context = 0;
  /// Llama3 and Yarn: a frequency is divided fully if it makes fewer turns than this in the
  /// original context, and not at all if it makes more than `high_turns`.
  double low_turns = 0;
  double high_turns = 0;
  /// Yarn: round those limits to whole features.
  bool truncates = true;
  /// LongRope: a divisor for each frequency, up to the original context and beyond it.
  std::vector<double> short_factors = {};
  std::vector<double> long_factors = {};
  /// The factor of the cosines and sines.
  double amplitude = 1;
};

/// The kinds of norm. `RmsPlusOne` multiplies by 1 + its weight, as in Gemma.
enum class NormType { Layer, Rms, RmsPlusOne };

/// A mixture of experts: MLPs of which a router chooses a few for each token.
struct Experts {
  int64_t count = 0;
  /// How many of them each token goes to.
  int64_t per_token = 0;
  /// The width inside an expert.
  int64_t hidden = 0;
  /// The chosen experts' probabilities are scaled to add up to 1.
  bool renormalizes = true;
  /// The blocks that have an ordinary MLP instead.
  std::vector<int64_t> dense_blocks = {};
  /// In training mode, the loss includes the load-balancing loss times this.
  double balancing_weight = 0;
};

/// A decoder, as data. The defaults describe GPT-2's parts.
struct Config {
  /// The `model_type` of config.json. It decides how the tensors are named in files.
  std::string family = "gpt2";
  int64_t vocabulary = 0;
  /// The most tokens in one sequence.
  int64_t context = 0;
  int64_t blocks = 0;
  int64_t width = 0;
  /// The width inside an MLP.
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t key_value_heads = 0;
  int64_t head_width = 0;
  /// "gelu", "gelu_new", "gelu_pytorch_tanh", "relu" or "silu".
  std::string activation = "gelu_new";
  /// The MLP multiplies the activation of one projection by a second projection.
  bool gated = false;
  NormType norm = NormType::Layer;
  double norm_epsilon = 1e-5;
  /// Each query head and key head is normalized, before it is rotated.
  bool head_norms = false;
  /// The outputs of attention and of the MLP are normalized, before they join the residual.
  bool output_norms = false;
  /// The head shares the embedding's weight.
  bool tied = true;
  bool qkv_bias = true;
  bool out_bias = true;
  bool mlp_bias = true;
  /// The factor of the attention scores. Unset, it is 1 / sqrt(head_width).
  std::optional<double> attention_scale = {};
  /// The scores of block i are also divided by i + 1.
  bool scale_by_depth = false;
  double embedding_scale = 1;
  /// The logits become `cap * tanh(logits / cap)`.
  std::optional<double> logit_cap = {};
  /// Unset, the model learns a table of positions.
  std::optional<Rope> rope = {};
  /// For the blocks with a window. Unset, they use `rope` too.
  std::optional<Rope> window_rope = {};
  /// For each block, the most keys that a token sees, or 0 for all. Empty means all in every block.
  std::vector<int64_t> windows = {};
  /// Its embedding gets no gradient from lookups.
  std::optional<int64_t> padding_id = {};
  /// `generate` stops after any of these. `from_pretrained` finds them in the model's files.
  std::vector<int64_t> end_tokens = {};
  /// The files hold int8 weights, as `save_pretrained` writes them for an int8 model.
  bool is_int8 = false;
  /// What config.json asks for, but `ModelOptions` decides: the dtype, and the dropout keys that
  /// are above 0. They are kept to tell the user.
  std::string dtype = {};
  std::vector<std::string> dropout_keys = {};
  /// Unset, every block has an ordinary MLP.
  std::optional<Experts> experts = {};

  /// Whether that block has a mixture of experts.
  bool has_experts(int64_t depth) const {
    return experts && std::ranges::count(experts->dense_blocks, depth) == 0;
  }

  /// The smallest published GPT-2.
  static Config gpt2() {
    return {.vocabulary = 50257,
            .context = 1024,
            .blocks = 12,
            .width = 768,
            .hidden = 3072,
            .heads = 12,
            .key_value_heads = 12,
            .head_width = 64};
  }
  /// Reads a config.json of transformers 4 or 5. Throws `ConfigError`, naming the key, on what it
  /// cannot run.
  static Config from_file(const std::filesystem::path& path);
};

}  // namespace shardwise::models
