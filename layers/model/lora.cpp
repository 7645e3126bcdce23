#include "shardwise/layers/lora.h"

#include <cmath>
#include <set>

#include "layers/model/data_parallel_hook.h"
#include "layers/model/weight_layers.h"
#include "parallel/groups/call_signature.h"
#include "parallel/sharding/split.h"
#include "shardwise/layers/experts.h"
#include "util/dotted_path.h"
#include "util/text.h"

namespace shardwise {
namespace {

using detail::concat;

constexpr int64_t kMaxLoraRank = 1 << 16;

/// The adapters that one layer will get.
struct AdaptedLayer {
  std::string path;
  LinearBase* layer;
  std::vector<LoraBlock> blocks = {};
  std::map<int64_t, const LoraEntry*> entries = {};  // by segment
};

LinearBase& adaptable_layer(torch::nn::Module& module) {
  auto* layer = dynamic_cast<LinearBase*>(&module);
  if (layer == nullptr) {
    throw ConfigError("it is a " + module.name() + "; only a Linear of Shardwise's takes adapters");
  }
  if (dynamic_cast<ExpertLinearImpl*>(layer) != nullptr) {
    throw ConfigError("it is an ExpertLinear, which takes no adapters");
  }
  if (layer->lora_a.defined()) throw ConfigError("it has adapters already; call merge_lora first");
  if (layer->weight.is_complex()) throw ConfigError("its weight is complex");
  return *layer;
}

void add_blocks(const LoraEntry& entry, AdaptedLayer& planned) {
  const auto segments =
      static_cast<int64_t>(detail::segment_count(planned.layer->sharded_weight().split()));
  if (entry.segment && (*entry.segment < 0 || *entry.segment >= segments)) {
    throw ConfigError(concat("it has no segment ", *entry.segment, "; it has ", segments));
  }
  const double alpha = entry.alpha.value_or(static_cast<double>(entry.rank));
  const bool is_whole = segments == 1 || (!entry.segment && !entry.per_segment);
  const int64_t first = entry.segment.value_or(0);
  for (int64_t segment = first; segment < (entry.segment ? first + 1 : segments); ++segment) {
    const auto [earlier, is_new] = planned.entries.emplace(segment, &entry);
    if (earlier->second != &entry) {
      throw ConfigError("`" + earlier->second->pattern + "` matches it too; keep one");
    }
    if (!is_new || (is_whole && segment > 0)) continue;  // a module may have several paths
    planned.blocks.push_back({is_whole ? std::nullopt : std::optional(segment), entry.rank, alpha});
  }
}

/// In the model's order, which is the order of the draws.
std::vector<AdaptedLayer> plan_adapters(ModuleRef model, const std::vector<LoraEntry>& plan) {
  std::map<size_t, std::string> problems;  // the first for each entry
  detail::PatternIndex patterns;
  for (const LoraEntry& entry : plan) patterns.add(entry.pattern);
  std::vector<AdaptedLayer> layers;
  std::map<const LinearBase*, size_t> places;
  std::set<size_t> used;
  detail::for_each_descendant(model.get(), [&](const std::string& path, torch::nn::Module& module) {
    for (const size_t index : patterns.matches(path)) {
      used.insert(index);
      try {
        LinearBase& layer = adaptable_layer(module);
        const auto [place, is_new] = places.emplace(&layer, layers.size());
        if (is_new) layers.push_back({path, &layer});
        add_blocks(plan[index], layers[place->second]);
      } catch (const ConfigError& error) {
        problems.emplace(index, concat("matches `", path, "`, but ", error.what()));
      }
    }
  });
  std::vector<std::string> lines;
  for (size_t index = 0; index < plan.size(); ++index) {
    const LoraEntry& entry = plan[index];
    if (entry.rank < 1 || entry.rank > kMaxLoraRank) {
      problems[index] = concat("has the rank ", entry.rank, "; give 1 to ", kMaxLoraRank);
    }
    if (!std::isfinite(entry.alpha.value_or(0)))
      problems[index] = "has an alpha that is not finite";
    if (!used.contains(index)) problems[index] = "matches no module; sw::summary lists the names";
    if (problems.contains(index)) lines.push_back("`" + entry.pattern + "` " + problems[index]);
  }
  if (lines.empty()) return layers;
  throw ConfigError("add_lora: the plan does not fit the model.\n  " + detail::join(lines, "\n  "));
}

std::set<const c10::TensorImpl*> adapter_tensors(ModuleRef model) {
  std::set<const c10::TensorImpl*> found;
  for (const auto& layer : detail::weight_layers(model.get())) {
    if (layer.linear == nullptr || !layer.linear->lora_a.defined()) continue;
    found.insert(
        {layer.linear->lora_a.unsafeGetTensorImpl(), layer.linear->lora_b.unsafeGetTensorImpl()});
  }
  return found;
}

struct Adapters : torch::nn::Module, Sharded {
  std::map<std::string, Placement> placements() const override { return by_name; }
  std::map<std::string, Placement> by_name;
};

}  // namespace

void add_lora(ModuleRef model, const std::vector<LoraEntry>& plan) {
  if (plan.empty()) throw ConfigError("add_lora: the plan is empty, so nothing would be trained");
  const auto parameters = detail::model_parameters(model);
  detail::refuse_data_parallel(parameters, "add_lora");
  std::vector<AdaptedLayer> layers = plan_adapters(model, plan);
  const auto earlier = adapter_tensors(model);
  for (const detail::ModelTensor& entry : parameters) {
    if (earlier.contains(entry.tensor.unsafeGetTensorImpl())) continue;
    entry.tensor.set_requires_grad(false).mutable_grad().reset();
  }
  for (AdaptedLayer& planned : layers) {
    std::ranges::sort(planned.blocks, {}, &LoraBlock::segment);
    planned.layer->add_lora(std::move(planned.blocks), planned.path);
  }
}

void merge_lora(ModuleRef model) {
  auto layers = detail::weight_layers(model.get());
  std::erase_if(layers,
                [](const auto& one) { return !one.linear || !one.linear->lora_a.defined(); });
  std::map<std::string, const LinearBase*> owners;
  for (const auto& layer : layers) {
    owners[layer.prefix + "weight"] = layer.linear;
    if (layer.linear->is_filled()) continue;
    throw ConfigError("merge_lora: `" + layer.prefix +
                      "weight` was built under SkipInit and never filled; load it first");
  }
  for (const detail::ModelTensor& entry : detail::model_parameters(model)) {
    const auto differs = [&](const std::string& name) {
      return owners[name] != owners[entry.name()];
    };
    if (std::ranges::none_of(entry.names, differs)) continue;
    throw ConfigError("merge_lora: `" + detail::join(entry.names, "` and `") +
                      "` are tied, so a merge would change both; keep the adapters unmerged");
  }
  const detail::CallScope caller("merge_lora");
  for (const auto& layer : layers) {
    const detail::CallScope name(layer.prefix);
    if (layer.linear->lora_a.defined()) layer.linear->merge_lora();  // unless by another path
  }
}

std::shared_ptr<torch::nn::Module> lora_adapters(ModuleRef model) {
  const auto tensors = adapter_tensors(model);
  if (tensors.empty()) throw ConfigError("lora_adapters: the model has none; call add_lora first");
  const auto root = std::make_shared<Adapters>();
  std::map<std::string, std::shared_ptr<torch::nn::Module>> modules = {{"", root}};  // by prefix
  for (const detail::ModelTensor& entry : detail::model_parameters(model)) {
    if (!tensors.contains(entry.tensor.unsafeGetTensorImpl())) continue;
    const std::string& name = entry.name();
    size_t start = 0;
    for (size_t dot = name.find('.'); dot != std::string::npos; dot = name.find('.', start)) {
      auto& child = modules[name.substr(0, dot + 1)];
      if (!child) {
        child = modules.at(name.substr(0, start))
                    ->register_module(name.substr(start, dot - start),
                                      std::make_shared<torch::nn::Module>());
      }
      start = dot + 1;
    }
    modules.at(name.substr(0, start))
        ->register_parameter(name.substr(start), entry.tensor, entry.tensor.requires_grad());
    root->by_name[name] = entry.placement;
  }
  return root;
}

}  // namespace shardwise
