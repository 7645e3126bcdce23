#include "shardwise/layers/quantize.h"

#include <set>

#include "layers/model/model_tensors.h"
#include "layers/model/module_walk.h"
#include "layers/stage_marks.h"
#include "parallel/groups/call_signature.h"
#include "shardwise/layers/linear.h"
#include "util/dotted_path.h"
#include "util/text.h"

namespace shardwise {
namespace {

using detail::concat;

/// Why the module's weight cannot become int8; empty if it can.
std::string why_not_quantizable(const torch::nn::Module& module) {
  const auto* table = dynamic_cast<const EmbeddingImpl*>(&module);
  const auto* linear = dynamic_cast<const LinearBase*>(&module);
  if (table == nullptr && linear == nullptr) {
    return "it is a " + module.name() + ", and not a Linear or Embedding of Shardwise's";
  }
  const at::Tensor& weight = table != nullptr ? table->weight : linear->weight;
  if (weight.scalar_type() == at::kChar) return "it is already quantized";
  const auto& sharded = table != nullptr ? table->sharded_weight() : linear->sharded_weight();
  if (sharded.is_split_over_data() && !sharded.data_shard()) return "a GatheredWeights holds it";
  if (!weight.is_floating_point()) return concat("its weight is ", weight.scalar_type());
  if (table != nullptr && table->options.max_norm())
    return "its `max_norm` would change the weight";
  return {};
}

/// The layers by their paths. Throws `ConfigError` unless all of them can be quantized.
std::map<std::string, torch::nn::Module*> layers_to_quantize(
    ModuleRef model, const std::vector<std::string>& patterns) {
  detail::PatternIndex index;
  for (const std::string& pattern : patterns) index.add(pattern);
  std::map<std::string, torch::nn::Module*> layers;
  std::map<size_t, std::string> problems;  // the first for each pattern
  std::set<size_t> used;
  detail::for_each_descendant(model.get(), [&](const std::string& path, torch::nn::Module& module) {
    for (const size_t match : index.matches(path)) {
      used.insert(match);
      layers[path] = &module;
      if (const std::string reason = why_not_quantizable(module); !reason.empty()) {
        problems.emplace(match,
                         concat("`", patterns[match], "` matches `", path, "`, but ", reason));
      }
    }
  });
  std::vector<std::string> lines;
  for (size_t i = 0; i < patterns.size(); ++i) {
    if (problems.contains(i)) lines.push_back(problems[i]);
    if (!used.contains(i)) {
      lines.push_back("`" + patterns[i] + "` matches no module; sw::summary lists the names");
    }
  }
  for (const auto& tensor : detail::model_parameters(model)) {
    const auto is_matched = [&](const std::string& name) {
      return name.ends_with(".weight") && layers.contains(name.substr(0, name.rfind('.')));
    };
    if (std::ranges::any_of(tensor.names, is_matched) &&
        !std::ranges::all_of(tensor.names, is_matched)) {
      lines.push_back("`" + detail::join(tensor.names, "` and `") +
                      "` are tied; match all or none");
    }
  }
  if (lines.empty()) return layers;
  throw ConfigError("quantize: the patterns do not fit the model.\n  " +
                    detail::join(lines, "\n  "));
}

}  // namespace

void quantize(ModuleRef model, const std::vector<std::string>& patterns) {
  const auto layers = layers_to_quantize(model, patterns);
  const detail::CallScope caller("quantize");
  std::map<const c10::TensorImpl*, std::pair<at::Tensor, at::ScalarType>> done;  // by weight
  for (const auto& [path, module] : layers) {
    const detail::CallScope name(path);
    const auto convert = [&done, module = module](auto& layer) {
      if (layer.weight_scale.defined()) return;  // a module with several paths
      auto& [scales, dtype] = done[layer.weight.unsafeGetTensorImpl()];
      if (!scales.defined()) {
        dtype = layer.weight.scalar_type();
        scales = layer.sharded_weight().quantize(layer.weight);
        detail::place_like(scales, layer.weight);
      }
      layer.weight_scale = module->register_buffer("weight_scale", scales);
      module->to(dtype);  // which tells a table the dtype of its output
    };
    if (auto* table = dynamic_cast<EmbeddingImpl*>(module)) {
      convert(*table);
    } else {
      convert(dynamic_cast<LinearBase&>(*module));
    }
  }
}

}  // namespace shardwise
