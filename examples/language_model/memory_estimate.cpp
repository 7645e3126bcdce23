// Counts the tensors that are alive at the three moments at which a step may peak: the loss, the
// end of backward, and the optimizer's update. It follows what the model's layers keep for
// backward.

#include "memory_estimate.h"

#include <numeric>

namespace lm {
namespace {

using sw::models::Config;

/// The run's sizes on a stage's rank with the largest shards.
struct Sizes {
  Sizes(const RunShape& run, int64_t stage)
      : has_tokens(stage == 0), has_head(stage + 1 == std::ssize(run.blocks_by_stage)) {
    const Config& config = run.config;
    const auto most = [](int64_t count, int64_t ranks) {
      const int64_t share = (count + ranks - 1) / ranks;
      return static_cast<double>(share);
    };
    const int64_t ranks = run.tensor_ranks;
    width = static_cast<double>(config.width);
    blocks = static_cast<double>(run.blocks_by_stage[stage]);
    queries = most(config.heads, ranks) * static_cast<double>(config.head_width);
    keys = most(config.key_value_heads * config.head_width, ranks);
    // A stage's blocks differ if only some have experts, so these are their means.
    double sparse = 0;
    const auto& counts = run.blocks_by_stage;
    const int64_t first = std::reduce(counts.begin(), counts.begin() + stage);
    for (int64_t depth = first; depth < first + counts[stage]; ++depth)
      sparse += config.has_experts(depth) ? 1 / blocks : 0;
    double stored_hidden = hidden = (1 - sparse) * most(config.hidden, ranks);
    if (const auto& experts = config.experts) {
      const double own = most(experts->count, run.expert_ranks);
      // Of a token's copies, these leave a rank and those arrive, if the experts are used evenly.
      const double sent =
          sparse * static_cast<double>(experts->per_token) / static_cast<double>(ranks);
      const double arrived =
          sent * own * static_cast<double>(run.expert_ranks) / static_cast<double>(experts->count);
      routed = (sent + arrived) * width;
      hidden += arrived * static_cast<double>(experts->hidden);
      stored_hidden += sparse * own * static_cast<double>(experts->hidden);
    }
    vocabulary = most(config.vocabulary, ranks);
    tokens = most(run.rows, run.data_ranks) * most(run.length, run.context_ranks);
    element = static_cast<double>(at::elementSize(run.options.dtype));
    residual = run.options.sequence_parallel ? width / static_cast<double>(ranks) : width;
    table = vocabulary * width;
    in_blocks = blocks * width * (2 * queries + 2 * keys + (config.gated ? 3 : 2) * stored_hidden);
    const int tables = std::min(config.tied ? 1 : 2, (has_tokens ? 1 : 0) + (has_head ? 1 : 0));
    matrices = in_blocks + tables * table +
               (config.rope || !has_tokens ? 0 : static_cast<double>(config.context) * width);
    if (tables == 0) table = 0;
    const auto under_way = [&](int64_t limit) {
      return std::min(static_cast<double>(limit), most(run.batch, run.rows));
    };
    const int64_t stages = std::ssize(run.blocks_by_stage);
    passes = under_way(stages - stage);
    if (run.is_pipeline && run.is_zero_bubble) postponed = under_way(stage + 1);
    const int64_t early_forwards = run.is_pipeline && run.is_zero_bubble ? stages : stages - stage;
    has_late_forwards = most(run.batch, run.rows) > static_cast<double>(early_forwards);
  }

  bool has_tokens, has_head;
  bool has_late_forwards;  // which follow the first weight gradients
  double passes;           // that wait for backward at once
  double postponed = 0;    // passes that wait for their weights' gradients
  double width, blocks, queries, keys, hidden, vocabulary, tokens;
  double element;                     // bytes
  double residual;                    // a token's share of the values between layers
  double routed = 0;                  // a token's values in the inputs and outputs of experts
  double table, in_blocks, matrices;  // values
};

/// What one block keeps for backward, for each token.
double block_bytes(const RunShape& run, const Sizes& n) {
  const Config& config = run.config;
  const bool is_frozen = run.adapter_values > 0;
  const double layer_input = run.options.int8 ? 4 : n.element;
  const double norm = config.norm == sw::models::NormType::Layer
                          ? n.element
                          : 4 + (is_frozen || n.element == 4 ? 0 : n.element);
  const double heads = n.queries + n.keys;
  double bytes = n.residual * (2 * layer_input + (config.output_norms ? 4 : 2) * norm);
  bytes += n.element * (heads + n.keys + (config.rope ? heads : 0) + n.queries);
  if (config.head_norms) bytes += heads * norm;
  const double before_down = !config.gated ? 1 : config.activation == "silu" ? 2 : 3;
  bytes += n.hidden * (before_down * n.element + layer_input);
  bytes += n.routed * n.element;
  return bytes + (run.options.dropout > 0 ? 2 * n.residual : 0);
}

double logits_bytes(const RunShape& run, const Sizes& n) {
  if (run.config.logit_cap) return 5 * 4 * n.tokens * n.vocabulary;  // the loss is not fused
  const double rows = std::min(n.tokens, std::max(256.0, (1 << 22) / n.vocabulary));
  return rows * n.vocabulary * (n.element == 4 || run.options.int8 ? 4 : 6);
}

/// What a block's weight gradients need for each token: each Linear's input, and its output's
/// gradient.
double postponed_bytes(const RunShape& run, const Sizes& n) {
  if (run.adapter_values > 0) return 0;
  return n.element *
         (4 * n.width + 2 * n.queries + 2 * n.keys + (run.config.gated ? 3 : 2) * n.hidden);
}

MemoryEstimate estimate_stage(const RunShape& run, const Sizes& n) {
  const auto from_stage = [&](int64_t stage) {
    return run.zero >= stage ? 1 / static_cast<double>(run.data_ranks) : 1;
  };
  const bool is_frozen = run.adapter_values > 0;
  const bool gathers = run.zero >= 2 && run.data_ranks > 1;
  const double stored = run.options.int8 ? 1 : n.element;
  const double gradient = run.accumulates ? 4 : n.element;
  // One of an adapter's two factors is split over the tensor ranks.
  const double adapters = static_cast<double>(run.adapter_values) *
                          (1 + 1 / static_cast<double>(run.tensor_ranks)) / 2 * n.blocks /
                          static_cast<double>(run.config.blocks);
  const double weights = n.matrices * stored * from_stage(2) + 4 * adapters;
  const double gradients = is_frozen ? 4 * adapters : n.matrices * gradient * from_stage(2);
  // Stage 1 leaves most adapters whole, since they are small.
  const double state =
      is_frozen ? 8 * adapters : n.matrices * (n.element == 4 ? 8 : 12) * from_stage(1);
  const double earlier_state = run.has_later_steps ? state : 0;

  const double block = n.tokens * block_bytes(run, n);
  const double a_pass =
      n.blocks * (run.options.recompute ? n.tokens * n.residual * n.element : block);
  const double a_postponed = n.blocks * n.tokens * postponed_bytes(run, n);
  // In its own backward, a pass turns from the one kind into the other.
  double at_loss =
      (n.passes - 1) * a_pass + (run.options.recompute ? 1.5 : 0.5) * block +
      (n.postponed > 0 ? (n.postponed - 1) * a_postponed + std::max(a_pass, a_postponed) : a_pass);
  // On few rows, a pipeline keeps the logits' gradient, and adds the head's in place.
  const bool keeps_logits = run.is_pipeline && !is_frozen && !gathers && n.element == 4 &&
                            n.tokens <= n.width && !run.config.logit_cap;
  if (n.has_head) {
    at_loss += keeps_logits ? std::max(1.0, n.postponed) * 4 * n.tokens * n.vocabulary
                            : logits_bytes(run, n);
    at_loss += gathers ? n.table * stored : 0;
  }
  if (gathers && run.zero == 2 && !run.options.recompute) at_loss += n.in_blocks * stored;
  // The head's gradient is summed in float32, and then rounded or reduce-scattered.
  const double head = is_frozen || !n.has_head || keeps_logits
                          ? 0
                          : n.table * (4 + (gathers        ? 4 * from_stage(2)
                                            : gradient < 4 ? 2
                                                           : 0));
  // A second gradient of the table is added to the head's, or to the earlier micro-batches'.
  const double tables = run.is_pipeline ? 0 : (run.config.tied ? 1 : 0) + (run.accumulates ? 1 : 0);
  const double at_end = block + (is_frozen ? 0 : tables * n.table * gradient * from_stage(2));
  const double at_update = is_frozen || n.element == 4 ? 0 : 8 * n.table * from_stage(1);
  // Otherwise the gradients exist only once the first micro-batch is gone.
  const double gone = n.has_late_forwards                ? 0
                      : n.postponed > 0 && n.passes == 1 ? a_postponed
                                                         : a_pass;
  return std::ranges::max({MemoryEstimate{weights, head, earlier_state, at_loss},
                           MemoryEstimate{weights, (run.accumulates ? gradients : 0) + head,
                                          earlier_state, at_loss - gone},
                           MemoryEstimate{weights, gradients, earlier_state, at_end},
                           MemoryEstimate{weights, gradients, state + at_update, 0}},
                          {}, &MemoryEstimate::total);
}

}  // namespace

MemoryEstimate estimate_memory(const RunShape& run) {
  std::vector<MemoryEstimate> stages(run.blocks_by_stage.size());
  for (int64_t stage = 0; stage < std::ssize(stages); ++stage)
    stages[stage] = estimate_stage(run, Sizes(run, stage));
  return std::ranges::max(stages, {}, &MemoryEstimate::total);
}

int64_t count_adapter_values(const Config& config, const std::vector<sw::LoraEntry>& plan) {
  const int64_t queries = config.heads * config.head_width;
  const int64_t keys = config.key_value_heads * config.head_width;
  int64_t values = 0;
  for (const sw::LoraEntry& entry : plan) {
    const std::string& path = entry.pattern;
    // The side of the layer that is not `width` long.
    int64_t other = config.vocabulary;
    if (path.ends_with("qkv"))
      other = !entry.segment ? queries + 2 * keys : entry.segment == 0 ? queries : keys;
    if (path.ends_with("out")) other = queries;
    if (path.ends_with("up")) other = config.hidden * (config.gated && !entry.segment ? 2 : 1);
    if (path.ends_with("down")) other = config.hidden;
    values += entry.rank * (config.width + other);
  }
  return values;
}

}  // namespace lm
