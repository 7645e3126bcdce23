#include "training/optim/state_shards.h"

#include <ATen/Functions.h>
#include <c10/util/accumulate.h>

#include "layers/model/model_tensors.h"
#include "parallel/collectives/gather.h"
#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// Below this many values, a parameter's all-gather would cost more than its state is worth.
constexpr int64_t kMinValues = 1 << 14;

/// The first dimension that gives each rank something, since its parts are contiguous.
int64_t dim_to_split(const std::vector<int64_t>& shape, int ranks) {
  const auto found = std::ranges::find_if(shape, [&](int64_t length) { return length >= ranks; });
  return (found != shape.end() ? found : std::ranges::max_element(shape)) - shape.begin();
}

}  // namespace

// The choices follow from whole shapes, so the ranks of a model make them alike on uneven shards.
StateShards::StateShards(ModuleRef model, const ProcessGroupManager& groups)
    : data_(groups.data()) {
  for (const ModelTensor& entry : model_parameters(model)) {
    const auto whole = entry.whole_shape();
    if (c10::multiply_integers(whole) < kMinValues || entry.tensor.layout() != at::kStrided ||
        !entry.is_here() || !entry.replicas(groups).spans(data_))
      continue;
    const int64_t dim = dim_to_split(whole, data_.size());
    indices_[entry.tensor.unsafeGetTensorImpl()] = entries_.size();
    entries_.push_back({entry.name(),
                        entry.tensor,
                        {dim, Partition::even(entry.tensor.size(dim), data_.size()), data_}});
  }
}

const Split* StateShards::split_of(const at::Tensor& parameter) const {
  const auto found = indices_.find(parameter.unsafeGetTensorImpl());
  if (found == indices_.end()) return nullptr;
  const Entry& entry = entries_[found->second];
  if (entry.split.dim < parameter.dim() &&
      parameter.size(entry.split.dim) == entry.split.partition.total())
    return &entry.split;
  throw Error(concat("AdamW: `", entry.name, "` has changed its shape since shard_state; make the ",
                     "optimizer after parallelize, fully_shard and the Pipeline"));
}

void StateShards::check_same_parameters(const std::vector<at::Tensor>& parameters) const {
  if (entries_.empty()) return;
  const CallScope caller("which parameters have gradients");
  const at::Tensor ranks_with_gradient = at::zeros({std::ssize(entries_)}, at::kInt);
  auto* counts = ranks_with_gradient.data_ptr<int32_t>();
  for (const at::Tensor& parameter : parameters) {
    const auto found = indices_.find(parameter.unsafeGetTensorImpl());
    if (found != indices_.end()) counts[found->second] = 1;
  }
  all_reduce_(ranks_with_gradient, data_);
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (counts[i] == 0 || counts[i] == data_.size()) continue;
    throw MismatchError(concat("AdamW::step: `", entries_[i].name, "` has a gradient on only ",
                               counts[i], " of the ", data_.size(),
                               " data ranks; call sync_gradients before each step"));
  }
}

void StateShards::all_gather(const at::Tensor& parameter) const {
  const auto found = indices_.find(parameter.unsafeGetTensorImpl());
  if (found == indices_.end()) return;
  const Entry& entry = entries_[found->second];
  const CallScope caller(entry.name);
  all_gather_(parameter, entry.split.dim, data_, entry.split.partition);
}

}  // namespace shardwise::detail
