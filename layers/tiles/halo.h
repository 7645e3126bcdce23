#pragma once

#include <memory>

#include "layers/tiles/halo_ranges.h"
#include "parallel/collectives/all_to_all.h"
#include "shardwise/layers/placement.h"

namespace shardwise::detail {

/// Where each rank's part starts, and then the whole length.
std::vector<int64_t> bounds_of(const Partition& partition);

/// Throws `InvalidArgument` unless `split` gives each rank one run of indices.
void require_contiguous(const Split& split);

/// Gives each rank a range of one split dimension, which may overlap other ranks' parts. Only the
/// overlaps travel, in one all-to-all. Results keep the memory format of their inputs.
class Halo : public std::enable_shared_from_this<Halo> {
 public:
  /// `wanted` has a range for each rank. `fill` is the value of a constant border. The ranks
  /// compare `about`, which must cover all that decides the ranges and the border.
  Halo(Split split, const std::vector<IndexRange>& wanted, Border border, const at::Scalar& fill,
       const std::string& about);

  /// What the other ranks hold of this rank's range. All ranks call it.
  at::Tensor exchange(const at::Tensor& x) const;
  /// This rank's range, from its part and the result of `exchange`. It may be a view of `x`.
  at::Tensor assemble(const at::Tensor& x, const at::Tensor& received) const;

  /// Both of those, as a new and differentiable tensor.
  at::Tensor extend(const at::Tensor& x) const;
  /// The gradient of this rank's part, from those of all ranks' ranges. It is differentiable.
  at::Tensor fold(const at::Tensor& gradient) const;

 private:
  friend struct HaloFunction;

  at::Tensor transfer(const at::Tensor& x, const std::vector<IndexRange>& slices,
                      const AllToAllPlan& plan) const;
  at::Tensor add_up(const at::Tensor& gradient) const;

  Split split_;
  at::Scalar fill_;
  std::string about_;
  int64_t length_;                    // of this rank's range
  std::vector<HaloPiece> own_;        // its pieces that this rank holds, the longest first
  std::vector<IndexRange> fills_;     // its slices in a constant border
  std::vector<IndexRange> received_;  // its slices that other ranks hold, by rank
  std::vector<IndexRange> sent_;      // the slices of this rank's part that others want, by rank
  std::optional<AllToAllPlan> plan_;
};

}  // namespace shardwise::detail
