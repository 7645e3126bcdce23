#include "layers/model/initial_values.h"

#include <ATen/Functions.h>

#include <cmath>
#include <set>

#include "parallel/groups/call_signature.h"
#include "parallel/sharding/replicas.h"
#include "shardwise/layers/model_state.h"
#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise {
namespace detail {
namespace {

/// Shards that were drawn from one RNG state start alike, even if their sizes differ.
constexpr int64_t kSampleValues = 8;
constexpr size_t kMinDistinctValues = 4;

/// A shard's first values, padded with zeros. They are NaN, which equals nothing, if they do not
/// look random: shards of zeros or of ones are rightly equal.
at::Tensor random_sample(const ModelTensor& entry) {
  at::Tensor sample = at::zeros({kSampleValues}, at::kDouble);
  if (!entry.tensor.is_floating_point()) return sample.fill_(NAN);
  const at::Tensor first = entry.tensor.detach().flatten().slice(0, 0, kSampleValues);
  sample.narrow(0, 0, first.numel()).copy_(first);
  const auto* values = sample.const_data_ptr<double>();
  const bool is_random = sample.isfinite().all().item<bool>() &&
                         std::set(values, values + first.numel()).size() >= kMinDistinctValues;
  return is_random ? sample : sample.fill_(NAN);
}

}  // namespace

void warn_of_equal_shards(const std::vector<ModelTensor>& tensors,
                          const ProcessGroupManager& groups) {
  for (const Group& axis : groups.axes()) {
    std::vector<const ModelTensor*> split;
    std::vector<at::Tensor> samples;
    for (const ModelTensor& entry : tensors) {
      if (!entry.is_parameter || Replicas(entry.placement, groups).spans(axis)) continue;
      split.push_back(&entry);
      samples.push_back(random_sample(entry));
    }
    if (split.empty()) continue;
    const at::Tensor all = all_gather(at::stack(samples).unsqueeze(0), 0, axis);
    const at::Tensor equal = all.slice(0, 1).eq(all.slice(0, 0, -1)).all(2).any(0).nonzero();
    if (equal.numel() == 0) continue;
    TORCH_WARN("sync_parameters: ranks of '", axis.name(), "' hold the same random values in ",
               "their shards of `", split[equal[0].item<int64_t>()]->name(), "`",
               equal.numel() > 1 ? concat(" and of ", equal.numel() - 1, " more") : "",
               ", so they will learn the same features. torch::nn::init on a shard does that; "
               "call it inside sw::initialize.");
  }
}

}  // namespace detail

void initialize(ModuleRef model, const std::function<void(const std::string&, at::Tensor)>& fill) {
  const detail::CallScope caller("initialize");
  const c10::NoGradGuard no_grad;
  for (const auto& entry : detail::model_parameters(model)) {
    const detail::CallScope name(entry.name());
    // Contiguous, because the order in which values are drawn follows the strides.
    // Another stage's tensor is filled too, so that the draws stay those of one process.
    const at::Tensor whole = entry.is_here()
                                 ? whole_tensor(entry.tensor, entry.placement).cpu().contiguous()
                                 : at::zeros(entry.whole_shape(), entry.tensor.dtype());
    const auto shape = whole.sizes().vec();
    fill(entry.name(), whole);
    if (whole.sizes() != shape) {
      throw Error(detail::concat("initialize: the function changed the shape of `", entry.name(),
                                 "` from ", at::IntArrayRef(shape), " to ", whole.sizes(),
                                 "; change only its values"));
    }
    if (!entry.is_here()) continue;
    entry.tensor.copy_(entry.placement.empty() ? whole : local_part(whole, entry.placement));
  }
}

}  // namespace shardwise
