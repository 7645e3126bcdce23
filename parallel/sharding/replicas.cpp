#include "parallel/sharding/replicas.h"

#include <algorithm>

#include "parallel/collectives/point_to_point.h"
#include "parallel/sharding/split.h"

namespace shardwise::detail {

namespace {

int stride_of(const Group& axis) { return axis.size() > 1 ? axis.ranks()[1] - axis.ranks()[0] : 1; }

}  // namespace

Replicas::Replicas(const Placement& placement, const ProcessGroupManager& groups,
                   std::vector<int> stages)
    : pipeline_(groups.pipeline()), stages_(std::move(stages)) {
  for (const Group& axis : groups.axes()) {
    if (!stages_.empty() && is_pipeline(axis, groups)) continue;
    // A split's group may be a union of axes. It splits those that lie wholly within it.
    const bool is_split = std::any_of(placement.begin(), placement.end(), [&](const Split& split) {
      return common_ranks(axis, split.group) == axis.size();
    });
    if (!is_split) axes_.push_back(axis);
  }
}

bool Replicas::spans(const Group& axis) const {
  return std::any_of(axes_.begin(), axes_.end(),
                     [&](const Group& ours) { return ours.ranks() == axis.ranks(); });
}

std::vector<Group> Replicas::groups() const {
  if (stages_.empty()) return axes_;
  if (!std::ranges::binary_search(stages_, pipeline_.rank())) return {};
  std::vector<Group> all = axes_;
  if (stages_.size() > 1) all.push_back(subgroup(pipeline_, stages_));
  return all;
}

bool Replicas::is_held_by(int rank) const {
  return stages_.empty() || std::ranges::binary_search(stages_, index_along(pipeline_, rank));
}

int Replicas::count() const {
  int count = std::max(1, static_cast<int>(stages_.size()));
  for (const Group& axis : axes_) count *= axis.size();
  return count;
}

int Replicas::first_holder(int rank) const {
  for (const Group& axis : axes_) rank -= index_along(axis, rank) * stride_of(axis);
  if (stages_.empty()) return rank;
  return rank + (stages_.front() - index_along(pipeline_, rank)) * stride_of(pipeline_);
}

int index_along(const Group& axis, int rank) { return rank / stride_of(axis) % axis.size(); }

}  // namespace shardwise::detail
