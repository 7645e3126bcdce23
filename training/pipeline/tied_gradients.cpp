#include "training/pipeline/tied_gradients.h"

#include <ATen/Functions.h>

#include "parallel/collectives/point_to_point.h"
#include "shardwise/parallel/collectives.h"
#include "training/data_parallel/buckets.h"

namespace shardwise::detail {
namespace {

bool is_tied_here(const ModelTensor& entry) {
  return entry.stages && entry.stages->holders.size() > 1 && entry.is_here() &&
         entry.is_parameter && entry.tensor.requires_grad();
}

}  // namespace

void drop_repeated_gradients(const std::vector<ModelTensor>& tensors) {
  for (const ModelTensor& entry : tensors) {
    if (is_tied_here(entry) && entry.stages->own_stage != entry.stages->holders.front())
      entry.tensor.mutable_grad().reset();
  }
}

void sum_tied_gradients(const std::vector<ModelTensor>& tensors, const Group& pipeline) {
  const CallScope caller("tied gradients");
  // All stages take the sets of stages in one order, so they cannot wait for each other in a cycle.
  std::map<std::vector<int>, Parameters> by_stages;
  for (const ModelTensor& entry : tensors) {
    if (is_tied_here(entry)) by_stages[entry.stages->holders].push_back(entry);
  }
  for (const auto& [stages, tied] : by_stages) {
    const Group group = subgroup(pipeline, stages);
    std::vector<GradientKind> kinds;
    for (const ModelTensor& entry : tied) kinds.push_back(gradient_kind(entry.tensor));
    all_reduce_(at::from_blob(kinds.data(), {std::ssize(kinds)}, at::kByte), group, ReduceOp::Max);
    reduce_gradients(tied, kinds, group, ReduceOp::Sum);
  }
}

}  // namespace shardwise::detail
