#pragma once

#include <string>
#include <vector>

#include "layers/model/model_tensors.h"
#include "shardwise/parallel/process_group_manager.h"
#include "shardwise/parallel/reduce_op.h"

// What `sync_gradients` and `DistributedDataParallel` share.
namespace shardwise::detail {

using Parameters = std::vector<ModelTensor>;

/// The kind of a parameter's gradient. If the ranks have different kinds, the greatest applies.
enum class GradientKind : uint8_t {
  None,
  Sparse,
  Dense,
  Late  // no bucket holds its final value
};

/// The model's parameters. Throws if one is split over `data`, since no mean applies to that,
/// unless `fully_shard` has split it.
Parameters replicated_over_data(ModuleRef model, const ProcessGroupManager& groups);

GradientKind gradient_kind(const at::Tensor& parameter);
/// The kind of the gradient that is still to be averaged.
inline GradientKind kind_to_average(const ModelTensor& parameter) {
  return parameter.is_fully_sharded ? GradientKind::None : gradient_kind(parameter.tensor);
}

/// Dense gradients that are flattened and all-reduced together.
class Bucket {
 public:
  /// Cuts the parameters that are `wanted` into buckets, in the order in which backward is likely
  /// to finish them: last parameter first.
  ///
  /// A bucket holds one dtype, placement and set of stages. Gloo's rounding depends on a value's
  /// offset in the buffer. Keeping shards of uneven size out of the bucket gives a replicated value
  /// the same offset, and so the same rounding, on every rank.
  static std::vector<Bucket> plan(const Parameters& parameters, const std::vector<bool>& wanted,
                                  int64_t bucket_bytes);

  /// Indices into the parameters.
  const std::vector<size_t>& members() const { return members_; }
  /// Says which parameters these are, so that ranks' buckets cannot be mixed up.
  const std::string& label() const { return label_; }

  /// The local gradients in one flat tensor, with zeros for those that are missing.
  const at::Tensor& pack(const Parameters& parameters);
  /// Copies the flat tensor's values into the gradients that are agreed to be `Dense`.
  void unpack(const Parameters& parameters, const std::vector<GradientKind>& agreed) const;

 private:
  std::vector<size_t> members_;
  std::string label_;
  at::Tensor flat_;
};

/// Sums or averages the gradients that are `Dense` bucket by bucket, and then the `Sparse` ones.
/// One that fills a bucket is not copied.
void reduce_gradients(const Parameters& parameters, const std::vector<GradientKind>& agreed,
                      const Group& group, ReduceOp op = ReduceOp::Mean);

}  // namespace shardwise::detail
