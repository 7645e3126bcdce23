// The decoder as a pipeline, with a layer for each block.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/autograd/custom_function.h>

#include <numeric>

#include "last_stage.h"
#include "shardwise/models/decoder.h"
#include "token_checks.h"

namespace shardwise::models {
namespace {

using at::Tensor;
using torch::autograd::variable_list;

/// The weights that each token is multiplied by. Attention's own work depends on the length.
std::vector<double> block_costs(const Config& config) {
  const int64_t attention = 2 * (config.heads + config.key_value_heads) * config.head_width;
  std::vector<double> costs(config.blocks);
  for (int64_t depth = 0; depth < config.blocks; ++depth) {
    const int64_t hidden = config.has_experts(depth)
                               ? config.experts->per_token * config.experts->hidden
                               : config.hidden;
    costs[depth] = static_cast<double>(attention + (config.gated ? 3 : 2) * hidden);
  }
  if (!costs.empty()) costs.back() += static_cast<double>(config.vocabulary);
  return costs;
}

MicroBatch own_rows_of(const Tensor& ids, const Tensor& targets, const Group& data) {
  const Placement rows = {{0, Partition::even(ids.size(0), data.size()), data}};
  return {{local_part(ids, rows), local_part(targets, rows)}, rows};
}

struct RefusesBackward : torch::autograd::Function<RefusesBackward> {
  static Tensor forward(torch::autograd::AutogradContext*, const Tensor& x) { return x.detach(); }
  static variable_list backward(torch::autograd::AutogradContext*, const variable_list&) {
    throw Error(
        "CausalLM: on several pipeline stages, loss() and forward() give no gradients; call "
        "forward_backward(micro_batches) instead");
  }
};

}  // namespace

std::vector<int64_t> blocks_by_stage(const Config& config, const ProcessGroupManager& groups) {
  return layers_by_stage(block_costs(config), groups);
}

void CausalLMImpl::divide_into_stages() {
  if (pipeline.size() == 1 && groups_.layout().pipeline_layers.empty()) return;
  const std::vector<int64_t> counts = as_pipeline().layers_by_stage();
  first_block = std::reduce(counts.begin(), counts.begin() + pipeline.rank());
  end_block = first_block + counts[pipeline.rank()];
}

// It is made for each call, since its layers refer to this object, which a program may copy.
Pipeline CausalLMImpl::as_pipeline() {
  std::vector<PipelineLayer> layers;
  for (const double cost : block_costs(config)) {
    const int64_t depth = std::ssize(layers);
    const auto forward = [this, depth](const variable_list& in,
                                       const MicroBatch& batch) -> variable_list {
      const Tensor& ids = batch.tensors[0];
      const Tensor targets = batch.tensors.size() > 1 ? batch.tensors[1] : Tensor();
      Pass pass = start_pass(ids, targets);
      if (depth > 0) {
        pass.rotation = {in[1], in[2]};
        pass.window_rotation = {in[3], in[4]};
      }
      const Hidden out =
          run_block(depth, depth > 0 ? Hidden{in[0], in[5]} : Hidden{embed(ids, pass)}, pass);
      if (depth + 1 < config.blocks) {
        return {out.x,
                pass.rotation.cos,
                pass.rotation.sin,
                pass.window_rotation.cos,
                pass.window_rotation.sin,
                out.usage};
      }
      return {targets.defined() ? loss_sum(out, targets) : logits(out, ids.size(1))};
    };
    layers.push_back({{c10::str("blocks.", depth)}, forward, cost});
  }
  layers.front().modules.emplace_back("tokens");
  if (positions) layers.front().modules.emplace_back("positions");
  for (const char* name : {"norm", "head"}) layers.back().modules.emplace_back(name);
  return {*this, std::move(layers), groups_};
}

Tensor CausalLMImpl::forward_backward(const std::vector<TokenBatch>& micro_batches) {
  if (micro_batches.empty()) throw Error("CausalLM: give one or more micro-batches");
  std::vector<MicroBatch> shares;
  StepCount step{0};
  for (const auto& [ids, targets] : micro_batches) {
    detail::check_targets(ids, targets, config);
    shares.push_back(own_rows_of(ids, targets, data));
    step.count += targets.ne(detail::kNoTarget).sum().item<int64_t>();
  }
  if (step.count == 0) throw Error("CausalLM: the micro-batches have no target to learn from");
  return as_pipeline().forward_backward(shares, step);
}

Tensor CausalLMImpl::evaluate_on_stages(const std::vector<MicroBatch>& batches) {
  if (is_training() && options.dropout > 0) {
    throw Error(
        "CausalLM: on several pipeline stages, only forward_backward has dropout; call eval() "
        "before loss() or forward()");
  }
  // A pipeline draws a seed. One stage would draw nothing here, and later draws must not differ.
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const Tensor rng_state = generator.get_state();
  Tensor sum;
  for (const variable_list& outputs : as_pipeline().forward(batches))
    sum = sum.defined() ? sum + outputs[0] : outputs[0];
  generator.set_state(rng_state);
  sum = detail::from_last_stage(sum, pipeline);
  return c10::GradMode::is_enabled() ? RefusesBackward::apply(sum.requires_grad_()) : sum;
}

Tensor CausalLMImpl::loss_sum_on_stages(const Tensor& ids, const Tensor& targets) {
  // Several micro-batches keep the stages busy together, but each reads all the weights again.
  constexpr int64_t kMinTokens = 128;
  const int64_t most = std::min(ids.size(0), ids.numel() / kMinTokens) / data.size();
  const int64_t count = balancing_weight() > 0  // which is a loss of the whole batch
                            ? 1
                            : std::clamp<int64_t>(most, 1, int64_t{4} * pipeline.size());
  const variable_list id_parts = ids.tensor_split(count);
  const variable_list target_parts = targets.tensor_split(count);
  std::vector<MicroBatch> shares(count);
  for (int64_t i = 0; i < count; ++i) shares[i] = own_rows_of(id_parts[i], target_parts[i], data);
  return evaluate_on_stages(shares);
}

}  // namespace shardwise::models
