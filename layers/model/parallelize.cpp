#include "shardwise/layers/parallelize.h"

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "config/validation.h"
#include "layers/gradient_sum.h"
#include "layers/model/model_tensors.h"
#include "layers/model/module_walk.h"
#include "layers/stage_marks.h"
#include "parallel/sharding/split.h"
#include "shardwise/layers/embedding.h"
#include "shardwise/layers/linear.h"
#include "util/dotted_path.h"
#include "util/text.h"

namespace shardwise {
namespace {

using detail::concat;
using Module = torch::nn::Module;

/// How one layer will be split. It has been checked, and `apply` carries it out.
struct LayerPlan {
  std::string path;
  Module* module;
  const PlanEntry* entry;
  Split weight;
  std::function<void()> apply;

  std::string parent() const { return path.substr(0, path.rfind('.') + 1); }
};

std::string why_unsplittable(const Module& module) {
  const bool linear = dynamic_cast<const torch::nn::LinearImpl*>(&module) != nullptr;
  if (!linear && dynamic_cast<const torch::nn::EmbeddingImpl*>(&module) == nullptr) {
    return "it is a " + module.name() + "; a plan splits only sw::Linear and sw::Embedding";
  }
  const std::string kind = linear ? "Linear" : "Embedding";
  return concat("a stock torch::nn::", kind, " cannot be split; declare it as sw::", kind);
}

template <typename Options>
LayerPlan plan_linear(LayerPlan layer, LinearImpl& linear, const Options& options,
                      const Group& group) {
  layer.weight = detail::LinearSpec(options, group).sharded.split();
  layer.apply = [&linear, options, group] { linear.split(options, group); };
  return layer;
}

/// Throws `ConfigError` if `entry` does not suit the module.
LayerPlan plan_layer(const std::string& path, Module& module, const PlanEntry& entry,
                     const Group& group) {
  auto* table = dynamic_cast<EmbeddingImpl*>(&module);
  auto* linear = dynamic_cast<LinearImpl*>(&module);
  if (table == nullptr && linear == nullptr) throw ConfigError(why_unsplittable(module));
  if ((table != nullptr ? table->group() : linear->group()).size() > 1) {
    throw ConfigError("it is already split");
  }
  detail::refuse_if_quantized(table != nullptr ? table->weight_scale : linear->weight_scale, "it",
                              "split");
  if ((table != nullptr ? table->sharded_weight() : linear->sharded_weight()).is_split_over_data())
    throw ConfigError("it is split over `data`; call fully_shard after parallelize");
  if (linear != nullptr && linear->lora_a.defined())
    throw ConfigError("it has adapters; call add_lora after parallelize");
  if ((table != nullptr) != (entry.style == "vocab")) {
    throw ConfigError("an embedding takes the style vocab, and a linear layer column or row");
  }
  const bool has_bias = linear != nullptr && linear->bias.defined();
  if (entry.bias.value_or(has_bias) != has_bias)
    throw ConfigError("a plan cannot add or drop a bias; leave `bias` out, or build the layer so");
  detail::check_not_summed_over(table != nullptr ? table->weight : linear->weight, group);
  LayerPlan layer{path, &module, &entry, {0, Partition::even(0, 1), group}, {}};
  if (table != nullptr) {
    layer.weight.partition = Partition::even(table->options.num_embeddings(), group.size());
    layer.apply = [table, group, &entry] { table->split(group, entry.sequence_dim); };
    return layer;
  }
  const auto common = [&](auto options) {
    return options.bias(linear->bias.defined())
        .pieces(entry.pieces)
        .sequence_dim(entry.sequence_dim);
  };
  const int64_t in = linear->options.in_features();
  const int64_t out = linear->options.out_features();
  if (entry.style == "row") {
    auto options = common(RowParallelLinearOptions(in, out));
    return plan_linear(layer, *linear,
                       options.input_is_parallel(entry.input_is_parallel.value_or(true)), group);
  }
  auto options = common(ColumnParallelLinearOptions(in, out));
  options.segments(entry.segments)
      .segment_pieces(entry.segment_pieces)
      .gather_output(entry.gather_output.value_or(false));
  return plan_linear(layer, *linear, options, group);
}

/// Every name of a weight must end up with the same split.
void check_ties(ModuleRef model, const std::vector<LayerPlan>& layers,
                std::vector<std::string>& problems) {
  std::map<std::string, std::string> planned;
  for (const LayerPlan& layer : layers)
    planned[layer.path + ".weight"] = detail::describe({layer.weight});
  const auto planned_split = [&](const std::string& name) {
    return planned.contains(name) ? planned[name] : "left whole";
  };
  for (const auto& tensor : detail::model_parameters(model)) {
    for (const std::string& name : tensor.names) {
      if (planned_split(name) == planned_split(tensor.name())) continue;
      problems.push_back(concat("`", tensor.name(), "` (", planned_split(tensor.name()), ") and `",
                                name, "` (", planned_split(name),
                                ") are tied; split both alike, as vocab and column do"));
    }
  }
}

/// A fused weight that is split without `segments` passes every shape check, but computes garbage.
void warn_of_fused_columns(const std::vector<LayerPlan>& layers) {
  std::map<std::string, std::map<int64_t, const LayerPlan*>> rows;  // by parent, then by width
  for (const LayerPlan& row : layers) {
    if (row.entry->style == "row") rows[row.parent()][row.weight.partition.total()] = &row;
  }
  const PlanEntry* warned = nullptr;
  for (const LayerPlan& column : layers) {
    const PlanEntry& entry = *column.entry;
    if (entry.style != "column" || !entry.segments.empty() || entry.gather_output.value_or(false))
      continue;
    const int64_t width = column.weight.partition.total();
    const LayerPlan* suspect = nullptr;
    const auto& siblings = rows[column.parent()];
    for (const auto& [row_width, row] : siblings) {
      if (width % row_width == 0) suspect = row;
    }
    if (siblings.contains(width) || suspect == nullptr || std::exchange(warned, &entry) == &entry)
      continue;
    TORCH_WARN("parallelize: `", column.path, "` is ", width / suspect->weight.partition.total(),
               " times as wide as the input of `", suspect->path,
               "`. If its weight is fused (q/k/v, ",
               "gate/up), give it `segments`, or each rank gets the wrong rows.");
  }
}

}  // namespace

void parallelize(ModuleRef model, const Plan& plan, const ProcessGroupManager& groups) {
  Layout layout = groups.layout();
  layout.plan = plan;
  detail::validate(layout);
  for (const at::Tensor& x : model.get().parameters()) detail::refuse_if_placed(x, "parallelize");
  detail::PatternIndex patterns;
  for (const PlanEntry& entry : plan) patterns.add(entry.pattern);
  std::vector<std::vector<std::pair<std::string, Module*>>> matches(plan.size());
  detail::for_each_descendant(model.get(), [&](const std::string& path, Module& module) {
    for (const size_t index : patterns.matches(path)) matches[index].emplace_back(path, &module);
  });

  std::vector<LayerPlan> layers;  // one for each path; a module may have several
  std::map<const Module*, const PlanEntry*> entry_of;
  std::vector<std::string> problems;
  for (size_t index = 0; index < plan.size(); ++index) {
    const PlanEntry& entry = plan[index];
    for (const auto& [path, module] : matches[index]) {
      try {
        const PlanEntry* first = entry_of.emplace(module, &entry).first->second;
        if (first != &entry) throw ConfigError("`" + first->pattern + "` matches it too; keep one");
        layers.push_back(plan_layer(path, *module, entry, groups.group(entry.group)));
      } catch (const ConfigError& error) {
        problems.push_back(
            concat("`", entry.pattern, "` matches `", path, "`, but ", error.what()));
        break;  // its other matches are most likely the same
      }
    }
    if (matches[index].empty()) {
      problems.push_back("`" + entry.pattern +
                         "` matches no module; sw::summary lists the names, and * is one element");
    }
  }
  if (problems.empty()) check_ties(model, layers, problems);
  if (!problems.empty()) {
    throw ConfigError("parallelize: the plan does not fit the model.\n  " +
                      detail::join(problems, "\n  "));
  }

  warn_of_fused_columns(layers);
  for (const LayerPlan& layer : layers) {
    if (entry_of.erase(layer.module) > 0) layer.apply();
  }
}

}  // namespace shardwise
