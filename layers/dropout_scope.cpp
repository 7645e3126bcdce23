#include "layers/dropout_scope.h"

#include "parallel/sharding/split.h"
#include "shardwise/layers/dropout.h"

namespace shardwise {
namespace detail {

Placement& scoped_splits() {
  thread_local Placement splits;
  return splits;
}

Placement with_scoped_splits(const Placement& placement, at::IntArrayRef shape) {
  if (scoped_splits().empty()) return placement;
  // The scope's splits come first, so that one of the call's may divide the same dimension further.
  Placement all;
  for (Split split : scoped_splits()) {
    if (split.dim < 0 && split.dim >= -std::ssize(shape)) split.dim += std::ssize(shape);
    const auto is_it = [&](const Split& other) { return same_split(split, other); };
    if (std::ranges::none_of(all, is_it) && std::ranges::none_of(placement, is_it))
      all.push_back(split);
  }
  all.insert(all.end(), placement.begin(), placement.end());
  // A group of one divides nothing, so it may also give the length that the other splits leave.
  std::erase_if(all, [&](const Split& split) {
    return split.group.size() == 1 && split.dim >= 0 && split.dim < std::ssize(shape) &&
           split.partition == Partition::even(shape[split.dim], 1);
  });
  return checked_placement(all, shape, "Dropout: under its DropoutScope, the input");
}

}  // namespace detail

DropoutScope::DropoutScope(const Placement& placement) : outer_(detail::scoped_splits()) {
  for (const Split& split : placement) detail::scoped_splits().push_back(split);
}

DropoutScope::~DropoutScope() { detail::scoped_splits() = std::move(outer_); }

}  // namespace shardwise
