#include "shardwise/layers/shared_weights.h"

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/instancenorm.h>
#include <torch/nn/modules/normalization.h>

#include "layers/gradient_sum.h"
#include "layers/model/model_tensors.h"
#include "layers/model/module_walk.h"
#include "layers/model/weight_layers.h"
#include "parallel/collectives/point_to_point.h"
#include "parallel/groups/call_signature.h"
#include "parallel/sharding/split.h"
#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise {
namespace detail {
namespace {

namespace nn = torch::nn;

template <typename... Kinds>
bool is_one_of(const nn::Module& module) {
  return ((dynamic_cast<const Kinds*>(&module) != nullptr) || ...);
}

template <typename Convolution>
bool overlaps(const nn::Module& module) {
  const auto* convolution = dynamic_cast<const Convolution*>(&module);
  if (convolution == nullptr) return false;
  const auto& options = convolution->options;
  for (size_t i = 0; i < options.stride().size(); ++i) {
    const int64_t reach = (*options.dilation())[i] * ((*options.kernel_size())[i] - 1) + 1;
    if (reach > (*options.stride())[i]) return true;
  }
  return false;
}

void warn_if_positions_mix(const nn::Module& module) {
  if (is_one_of<nn::BatchNorm1dImpl, nn::BatchNorm2dImpl, nn::BatchNorm3dImpl, nn::GroupNormImpl,
                nn::InstanceNorm1dImpl, nn::InstanceNorm2dImpl, nn::InstanceNorm3dImpl>(module)) {
    TORCH_WARN_ONCE(
        "SharedWeights: ", module.name(), " takes its statistics from this rank's part ",
        "alone, so the result depends on the layout; use sw::SyncBatchNorm or LayerNorm");
  }
  if (overlaps<nn::Conv1dImpl>(module) || overlaps<nn::Conv2dImpl>(module) ||
      overlaps<nn::Conv3dImpl>(module) || overlaps<nn::ConvTranspose1dImpl>(module) ||
      overlaps<nn::ConvTranspose2dImpl>(module) || overlaps<nn::ConvTranspose3dImpl>(module)) {
    TORCH_WARN_ONCE("SharedWeights: the windows of ", module.name(), " overlap, so it is wrong at ",
                    "the edges of tiles unless each tile brings a border from its neighbours");
  }
}

/// `owner` names the caller in the all-reduces' labels.
void sum_over_replicas(const nn::Module& module, const Group& group, const std::string& owner) {
  if (group.size() == 1) return;
  reject_id_dependent_options(module, group);
  for_each_module(module,
                  [](const std::string&, const nn::Module& one) { warn_if_positions_mix(one); });
  const auto share = [&](const at::Tensor& x, const Placement& placement, const std::string& name) {
    sum_gradients_over(x, subgroup(group, ranks_with_same_shard(group, placement)), owner, name);
  };
  for (const ModelTensor& entry : model_parameters(module)) {
    share(entry.tensor, entry.placement, entry.name());
  }
  // An int8 weight can have no hook, so its scales tell a later `add_lora` of the sum.
  for (const WeightLayer& layer : weight_layers(module)) {
    if (layer.scales.defined())
      share(layer.scales, layer.sharded->placement(), layer.prefix + "weight_scale");
  }
}

}  // namespace

void share_weights(const nn::Module& module, const Group& group) {
  if (group.size() == 1) return;
  for (const ModelTensor& entry : model_parameters(module)) {
    for (const Split& split : entry.placement) {
      if (common_ranks(split.group, group) <= 1) continue;
      throw ConfigError(concat("SharedWeights: `", entry.name(), "` is split over '",
                               split.group.name(), "', so it cannot be shared over '", group.name(),
                               "'; wrap only the modules that are whole on that group"));
    }
  }
  sum_over_replicas(module, group, "SharedWeights");
}

void sync_shared_weights(const nn::Module& module, const Group& group) {
  const CallScope caller("SharedWeights::sync");
  const auto tensors = model_tensors(module);
  check_same_model(tensors, group);
  for (const ModelTensor& entry : tensors) {
    const CallScope name(sum_label(entry.tensor, group));
    broadcast_(entry.tensor, 0, group);
  }
}

}  // namespace detail

void share_weights(ModuleRef model, const Group& group) {
  detail::sum_over_replicas(model.get(), group, "share_weights");
}

}  // namespace shardwise
