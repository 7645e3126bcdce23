#pragma once

#include <array>
#include <memory>
#include <string>

#include "layers/future.h"
#include "shardwise/layers/placement.h"

namespace shardwise::detail {

/// The order in which one model's weights are gathered, and the gather that has been started early.
struct GatherOrder;
std::shared_ptr<GatherOrder> new_gather_order();

/// The calls for one weight whose rows are split over `data`, as in ZeRO's stages 2 and 3. "Whole"
/// here means all the rows that this rank would hold without that split.
///
/// Where the transport runs beside the compute, each gather also starts the one that followed it
/// last time. The result is used only if that guess was right, and the weight's version is
/// unchanged. So whatever changes a weight must bump its version on all ranks, even an empty one's.
class DataShard : public std::enable_shared_from_this<DataShard> {
 public:
  DataShard(Split split, std::string label, bool keeps_whole, std::shared_ptr<GatherOrder> order);
  /// The same split, for a clone's weight.
  std::shared_ptr<DataShard> for_clone() const;

  const Split& split() const { return split_; }
  /// Where this rank's rows start in the whole.
  int64_t first_row() const { return split_.partition.offset(split_.group.rank()); }
  /// Keeps the weight from being gathered early, until its next forward pass.
  void forget_weight() { weight_.reset(); }
  /// Whether forward keeps the whole weight for backward, as in stage 2.
  bool keeps_whole() const { return keeps_whole_; }

  /// The whole weight for a layer's forward pass. It is differentiable if `shard` needs a gradient.
  at::Tensor gather_for_forward(const at::Tensor& shard);
  at::Tensor gather_for_backward(const at::Tensor& shard);
  /// The whole weight for an input's gradient in `dtype`: `kept` from forward, which may be
  /// undefined, or else a new gather.
  at::Tensor kept_or_gathered(const at::Tensor& kept, const at::Tensor& shard,
                              at::ScalarType dtype);
  /// Gathers any tensor with this split, and without a part in the order of gathers.
  at::Tensor gather(const at::Tensor& shard) const;
  /// This rank's rows of the mean of the ranks' whole gradients.
  Future reduce_scatter(const at::Tensor& gradient) const;

  /// `[..., width]`: the whole table's rows for `ids`, which differ between the ranks. Only those
  /// rows travel. `look_up` gives the rows of this rank's shard that the ranks ask for, and gets
  /// the sum of their gradients, not the mean.
  at::Tensor fetch_rows(const at::Tensor& ids,
                        const std::function<at::Tensor(const at::Tensor&)>& look_up) const;

 private:
  friend struct GatherOrder;
  enum Pass { kForward, kRecompute, kBackward, kPasses };

  at::Tensor gather_in_order(const at::Tensor& shard, Pass pass);
  void prefetch();

  Split split_;
  std::string label_;
  bool keeps_whole_;
  std::shared_ptr<GatherOrder> order_;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weight_;  // as last used
  std::array<std::weak_ptr<DataShard>, kPasses> next_;
  int64_t sweep_ = -1;  // the last in which it was gathered
};

}  // namespace shardwise::detail
