#include "training/pipeline/stage.h"

#include <cmath>
#include <numeric>
#include <set>

#include "config/validation.h"
#include "layers/gradient_sum.h"
#include "layers/model/model_copies.h"
#include "layers/model/model_tensors.h"
#include "layers/model/module_walk.h"
#include "parallel/sharding/split.h"
#include "schedule/balance.h"
#include "util/text.h"

namespace shardwise {
namespace detail {
namespace {

using StagesByPath = std::map<std::string, std::set<int>>;

template <typename... Parts>
[[noreturn]] void refuse_layers(const Parts&... problem) {
  throw ConfigError(concat("Pipeline: ", problem...));
}

std::vector<double> costs_of(const std::vector<PipelineLayer>& layers) {
  std::vector<double> costs(layers.size());
  std::ranges::transform(layers, costs.begin(), &PipelineLayer::cost);
  return costs;
}

StagesByPath stages_by_path(const Stage& stage, const std::vector<ModelTensor>& tensors) {
  std::set<std::string> known;
  for_each_descendant(stage.model.get(),
                      [&](const std::string& path, torch::nn::Module&) { known.insert(path); });
  for (const ModelTensor& entry : tensors) known.insert(entry.names.begin(), entry.names.end());
  StagesByPath stages;
  size_t index = 0;
  for (int owner = 0; owner < std::ssize(stage.counts); ++owner) {
    for (const size_t end = index + stage.counts[owner]; index < end; ++index) {
      if (!stage.layers[index].forward) refuse_layers("layer ", index, " has no `forward`");
      for (const std::string& path : stage.layers[index].modules) {
        if (!known.contains(path)) {
          refuse_layers("layer ", index, " names `", path, "`, which is no module, parameter or ",
                        "buffer of the model; sw::summary lists the names");
        }
        stages[path].insert(owner);
      }
    }
  }
  return stages;
}

/// The stages that name the tensor, or a module above it.
std::vector<int> stages_that_use(const ModelTensor& entry, const StagesByPath& stages) {
  std::set<int> users;
  for (const std::string& name : entry.names) {
    for (size_t end = name.size(); end != std::string::npos && end > 0;
         end = name.rfind('.', end - 1)) {
      const auto found = stages.find(name.substr(0, end));
      if (found != stages.end()) users.insert(found->second.begin(), found->second.end());
    }
  }
  return {users.begin(), users.end()};
}

void check_can_place(const ModelTensor& entry, const std::vector<int>& users,
                     const Group& pipeline) {
  if (users.empty()) {
    refuse_layers("no layer names `", entry.name(),
                  "`, so it has no stage; add it, or its module, to a layer's `modules`");
  }
  const auto crosses_stages = [&](const Split& split) {
    return common_ranks(split.group, pipeline) > 1;
  };
  if (std::ranges::any_of(entry.placement, crosses_stages) ||
      is_summed_over(entry.tensor, pipeline)) {
    refuse_layers("`", entry.name(), "` is split or shared over a group that spans the stages; ",
                  "use a group within one stage, such as `tensor`");
  }
  if (entry.stages && (entry.stages->stages != pipeline.size() ||
                       !std::ranges::includes(entry.stages->holders, users))) {
    refuse_layers("an earlier Pipeline has put `", entry.name(), "` on stage ",
                  join(entry.stages->holders, " and "), " of ", entry.stages->stages,
                  "; to divide the model anew, build it again and load it");
  }
}

}  // namespace

Stage::Stage(ModuleRef model, std::vector<PipelineLayer> all_layers,
             const ProcessGroupManager& groups)
    : model(model),
      groups(groups),
      layers(std::move(all_layers)),
      counts(layers_by_stage(costs_of(layers), groups)),
      first_layer(std::reduce(counts.begin(), counts.begin() + index())),
      end_layer(first_layer + counts[index()]) {
  const Group& pipeline = groups.pipeline();
  const auto tensors = model_tensors(model);
  const StagesByPath stages = stages_by_path(*this, tensors);
  for (const ModelTensor& entry : tensors)
    check_can_place(entry, stages_that_use(entry, stages), pipeline);
  for (const ModelTensor& entry : tensors) {
    if (pipeline.size() == 1 || entry.stages) continue;
    place_on_stages(entry.tensor, {stages_that_use(entry, stages), index(), pipeline.size(),
                                   entry.tensor.sizes().vec()});
  }
  tell_dropouts_their_copy(model, groups.data());
}

}  // namespace detail

std::vector<int64_t> layers_by_stage(const std::vector<double>& costs,
                                     const ProcessGroupManager& groups) {
  using detail::concat;
  const Layout& layout = groups.layout();
  const int64_t layers = std::ssize(costs);
  if (layers < 1 || layers > detail::kMaxLayers)
    detail::refuse_layers("there are ", layers, " layers; give 1 to ", detail::kMaxLayers);
  if (std::ranges::min(costs) < 0 || !std::isfinite(std::reduce(costs.begin(), costs.end())))
    detail::refuse_layers("each layer's `cost` must be a finite number of 0 or more");
  if (const auto& given = layout.pipeline_layers; !given.empty()) {
    if (const int64_t sum = std::reduce(given.begin(), given.end()); sum != layers) {
      detail::reject(layout, "pipeline_layers",
                     concat("`pipeline_layers` adds up to ", sum, ", but the model has ", layers,
                            " layers; correct it, or leave it out"));
    }
    return given;
  }
  if (layers < groups.pipeline().size()) {
    detail::reject(
        layout, "pipeline",
        concat("there are ", groups.pipeline().size(), " stages, but the model has only ", layers,
               layers == 1 ? " layer" : " layers", "; use fewer stages"));
  }
  return detail::balance_layers(costs, groups.pipeline().size());
}

}  // namespace shardwise
