#include "parallel/sharding/replicas.h"

#include <algorithm>

#include "parallel/sharding/split.h"

namespace shardwise::detail {

Replicas::Replicas(const Placement& placement, const ProcessGroupManager& groups) {
  for (const Group& axis : groups.axes()) {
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

int Replicas::count() const {
  int count = 1;
  for (const Group& axis : axes_) count *= axis.size();
  return count;
}

int Replicas::first_holder(int rank) const {
  for (const Group& axis : axes_) {
    const int stride = axis.ranks()[1] - axis.ranks()[0];
    rank -= rank / stride % axis.size() * stride;
  }
  return rank;
}

}  // namespace shardwise::detail
