#include "shardwise/layers/fully_shard.h"

#include "layers/data_shard.h"
#include "layers/gradient_sum.h"
#include "layers/labels.h"
#include "layers/model/data_parallel_hook.h"
#include "layers/model/weight_layers.h"
#include "parallel/groups/zero_setup.h"

namespace shardwise {

void fully_shard(ModuleRef model, const ProcessGroupManager& groups) {
  const Group& data = groups.data();
  groups.zero_setup()->note_sharded_weights();
  if (groups.layout().zero < 2 || data.size() == 1) return;
  const detail::CallScope caller("fully_shard");
  const auto parameters = detail::model_parameters(model);
  detail::refuse_data_parallel(parameters, "fully_shard");
  for (const auto& entry : parameters) detail::refuse_if_placed(entry.tensor, "fully_shard");
  detail::reject_id_dependent_options(model.get(), data);
  detail::check_same_model(parameters, data);

  std::map<std::string, detail::WeightLayer> layers;
  for (const auto& layer : detail::weight_layers(model.get())) {
    layers.emplace(layer.prefix + "weight", layer);
  }
  const auto order = detail::new_gather_order();
  for (const detail::ModelTensor& entry : parameters) {
    // Another kind of module could not gather a weight that it is tied to.
    const auto is_ours = [&](const std::string& name) {
      return layers.contains(name) && layers.at(name).weight.is_same(entry.tensor) &&
             !layers.at(name).sharded->is_split_over_data();
    };
    if (!std::ranges::all_of(entry.names, is_ours) || detail::is_summed_over(entry.tensor, data) ||
        !entry.replicas(groups).spans(data))
      continue;
    const std::string label = detail::distinct_name("`" + entry.name() + "`", data);
    const detail::CallScope name(label);
    const auto shard = std::make_shared<detail::DataShard>(
        Split{0, Partition::even(entry.tensor.size(0), data.size()), data}, label,
        /*keeps_whole=*/groups.layout().zero == 2, order);
    for (const std::string& alias : entry.names) {
      const detail::WeightLayer& layer = layers.at(alias);
      layer.sharded->shard_over_data(shard, layer.weight, layer.scales, alias != entry.name());
    }
  }
}

GatheredWeights::GatheredWeights(ModuleRef model) {
  const detail::CallScope caller("GatheredWeights");
  std::map<const c10::TensorImpl*, std::shared_ptr<void>> by_weight;
  for (const auto& layer : detail::weight_layers(model.get())) {
    if (!layer.sharded->is_split_over_data() || detail::is_on_other_stages(layer.weight)) continue;
    auto& held = by_weight[layer.weight.unsafeGetTensorImpl()];
    held = layer.sharded->hold_gathered(layer.weight, layer.scales, held);
    held_.push_back(held);
  }
}

}  // namespace shardwise
