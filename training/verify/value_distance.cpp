#include "training/verify/value_distance.h"

#include <ATen/Functions.h>

#include <cmath>

#include "shardwise/parallel/collectives.h"

namespace shardwise::detail {
namespace {

/// This rank's sum of squared differences, its sum of squared values, and its number of values.
std::array<double, 3> local_sums(const ModelTensor& ours, const at::Tensor& whole) {
  if (!ours.is_here()) return {};
  if (!whole.sizes().equals(ours.whole_shape())) return {INFINITY, 0, 1};
  const auto wide = whole.is_complex() ? at::kComplexDouble : at::kDouble;
  const at::Tensor found = ours.tensor.detach().to(at::kCPU, wide);
  const at::Tensor expected = local_part(whole, ours.placement).to(at::kCPU, wide);
  const at::Tensor same = found.isclose(expected, 0, 0, /*equal_nan=*/true);
  return {(found - expected).abs().masked_fill_(same, 0).square().sum().item<double>(),
          expected.abs().nan_to_num(0, 0).square().sum().item<double>(),
          static_cast<double>(found.numel())};
}

}  // namespace

std::vector<ValueDistance> value_distances(const std::vector<ModelTensor>& split,
                                           const std::vector<ModelTensor>& twin,
                                           const ProcessGroupManager& groups) {
  const at::Tensor sums = at::zeros({std::ssize(split), 3}, at::kDouble);
  auto rows = sums.accessor<double, 2>();
  for (int64_t i = 0; i < std::ssize(split); ++i) {
    std::ranges::copy(local_sums(split[i], twin[i].tensor), rows[i].data());
  }
  all_reduce_(sums, groups.world());
  std::vector<ValueDistance> distances;
  for (int64_t i = 0; i < std::ssize(split); ++i) {
    const double count = std::max(1.0, rows[i][2]);
    distances.push_back({std::sqrt(rows[i][0] / count), std::sqrt(rows[i][1] / count)});
  }
  return distances;
}

}  // namespace shardwise::detail
