#include "layers/dropout_scope.h"

#include "parallel/sharding/split.h"
#include "shardwise/layers/dropout.h"

namespace shardwise {
namespace detail {

Placement& scoped_splits() {
  thread_local Placement splits;
  return splits;
}

Placement with_scoped_splits(Placement placement, at::IntArrayRef shape) {
  if (scoped_splits().empty()) return placement;
  const std::string name = "Dropout: under its DropoutScope, the input";
  for (const Split& given : scoped_splits()) {
    const Split split = checked_placement({given}, shape, name).front();
    const auto is_it = [&](const Split& other) { return same_split(split, other); };
    if (std::none_of(placement.begin(), placement.end(), is_it)) placement.push_back(split);
  }
  // A group of one divides nothing, so it may name a dimension that another split divides.
  std::erase_if(placement, [](const Split& split) { return split.group.size() == 1; });
  return checked_placement(placement, shape, name);
}

}  // namespace detail

DropoutScope::DropoutScope(const Placement& placement) : outer_(detail::scoped_splits()) {
  for (const Split& split : placement) detail::scoped_splits().push_back(split);
}

DropoutScope::~DropoutScope() { detail::scoped_splits() = std::move(outer_); }

}  // namespace shardwise
