#include "training/pipeline/stage_pass.h"

#include <ATen/core/PhiloxRNGEngine.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include "shardwise/errors.h"
#include "shardwise/layers/dropout.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

using at::Tensor;
using torch::autograd::variable_list;

/// Keeps the gradient of a stage's input. Unlike a leaf, such an input may be changed in place, as
/// it may on one stage.
struct InputSink : Node {
  variable_list apply(variable_list&& gradients) override {
    // Whether a gradient is defined may differ between tensor ranks, but all must run backward.
    gradient = gradients[0].defined() ? gradients[0] : input_metadata(0).zeros_like();
    return {};
  }
  Tensor gradient;
};

uint64_t layer_seed(uint64_t key, int micro_batch, int64_t layer) {
  at::Philox4_32 engine(key, micro_batch, layer);
  const uint64_t high = engine();
  return high << 32 | engine();
}

std::string name_layer(const Stage& stage, int64_t index) {
  const auto& modules = stage.layers[index].modules;
  return concat("layer ", index, modules.empty() ? "" : " (`" + join(modules, "`, `") + "`)",
                " of the Pipeline");
}

variable_list run_layer(const Stage& stage, int64_t index, const variable_list& inputs,
                        const MicroBatch& batch) try {
  return stage.layers[index].forward(inputs, batch);
} catch (c10::Error& error) {
  const char* hint = "; if a tensor is empty that should not be, add it to the layer's `modules`";
  error.add_context(concat("in ", name_layer(stage, index), stage.counts.size() > 1 ? hint : ""));
  throw;
} catch (const Error&) {
  throw;
} catch (const std::exception& error) {
  // The text of such an exception cannot be extended, and the program may rely on its type.
  TORCH_WARN(name_layer(stage, index), " threw: ", error.what());
  throw;
}

}  // namespace

variable_list StagePass::forward(const Stage& stage, variable_list inputs, const MicroBatch& batch,
                                 const StepRandomness& random) {
  for (Tensor& x : inputs) {
    input_sinks_.emplace_back();
    if (!x.defined() || !x.requires_grad()) continue;
    x = x.detach();
    input_sinks_.back() = make_node<InputSink>();
    torch::autograd::create_gradient_edge(x, input_sinks_.back());
  }
  const DropoutScope scope(batch.placement);
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(WeightGradQueue::current(), queue_)] {
        WeightGradQueue::current() = outer;
      });
  variable_list values = std::move(inputs);
  for (int64_t index = stage.first_layer; index < stage.end_layer; ++index) {
    random.generators.seed_generators(layer_seed(random.key, micro_batch_, index));
    values = run_layer(stage, index, values, batch);
  }
  for (Tensor& x : values) {
    const bool is_tracked = x.defined() && x.requires_grad() && c10::GradMode::is_enabled();
    output_edges_.push_back(is_tracked ? torch::autograd::impl::gradient_edge(x) : Edge());
    if (x.defined()) x = x.detach();
    if (is_tracked) x.set_requires_grad(true);
  }
  return values;
}

variable_list StagePass::backward(const variable_list& output_grads) {
  torch::autograd::edge_list roots;
  variable_list root_grads;
  for (size_t i = 0; i < output_edges_.size(); ++i) {
    if (!output_grads.at(i).defined()) continue;
    roots.push_back(output_edges_[i]);
    root_grads.push_back(output_grads[i]);
  }
  output_edges_.clear();
  queue_->set_open(true);
  if (!roots.empty()) {
    torch::autograd::Engine::get_default_engine().execute(
        roots, root_grads, /*keep_graph=*/false, /*create_graph=*/false, /*accumulate_grad=*/true);
  }
  queue_->set_open(false);
  variable_list input_grads;
  for (const NodePointer& sink : std::exchange(input_sinks_, {}))
    input_grads.push_back(sink ? std::move(static_cast<InputSink&>(*sink).gradient) : Tensor());
  return input_grads;
}

}  // namespace shardwise::detail
