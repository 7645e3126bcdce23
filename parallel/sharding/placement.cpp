#include "shardwise/layers/placement.h"

#include <ATen/Functions.h>

#include <ranges>

#include "parallel/collectives/arguments.h"
#include "parallel/sharding/split.h"
#include "shardwise/parallel/collectives.h"

namespace shardwise {

at::Tensor local_part(const at::Tensor& whole, const Placement& placement) {
  detail::check_tensor(whole);
  const Placement checked =
      detail::checked_whole_placement(placement, whole.sizes(), "local_part: the tensor");
  at::Tensor part = whole.detach();
  for (const Split& split : checked) {
    std::vector<at::Tensor> runs;
    for (const auto& run : detail::runs_of(split, split.group.rank())) {
      runs.push_back(part.narrow(split.dim, run.whole, run.length));
    }
    part = runs.size() == 1 ? runs[0] : at::cat(runs, split.dim);
  }
  return part.clone(detail::format_of(whole));
}

at::Tensor whole_tensor(const at::Tensor& local, const Placement& placement) {
  detail::check_tensor(local);
  if (placement.empty()) return local.detach().clone();
  at::Tensor whole = local;
  const Placement checked =
      detail::checked_placement(placement, local.sizes(), "whole_tensor: the tensor");
  for (const Split& split : std::views::reverse(checked)) {
    whole = all_gather(whole, split.dim, split.group, split.partition);
    whole = detail::unfuse(whole, split.dim, split);
  }
  return whole;
}

}  // namespace shardwise
