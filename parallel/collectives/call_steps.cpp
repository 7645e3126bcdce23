#include "parallel/collectives/call_steps.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Functions.h>
#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>

namespace shardwise::detail {

using at::Tensor;

void describe(CallContext& call, const Tensor& x) {
  check_tensor(x);
  call.signature.dtype = x.scalar_type();
  call.signature.device = x.device().type();
  call.signature.shape.emplace(x.sizes().begin(), x.sizes().end());
}

int64_t describe_shard(CallContext& call, const Tensor& x, int64_t dim) {
  describe(call, x);
  dim = wrap_dim(dim, x.sizes());
  (*call.signature.shape)[dim] = CallSignature::kAny;
  call.signature.dims = {dim};
  return dim;
}

void describe_partition(CallContext& call, const Partition& partition) {
  call.signature.lengths.append(partition.sizes().begin(), partition.sizes().end());
}

void describe_root(CallContext& call, int64_t root) {
  call.signature.root = static_cast<int>(root);
  require(root >= 0 && root < call.size(), "root ", root, " is not in this group of ", call.size(),
          "; give a rank within the group, not a world rank");
}

void check_writable(const Tensor& x) {
  require(at::has_internal_overlap(x) != at::MemOverlap::Yes,
          "the tensor is expanded, so it cannot be written in place; clone() it first");
  require(!x.is_inference() || c10::InferenceMode::is_enabled(),
          "an inference tensor cannot be written outside InferenceMode; clone() it first");
}

bool is_dense(const Tensor& x) { return x.is_contiguous() && !x.is_conj() && !x.is_neg(); }

Tensor dense(const Tensor& x) {
  return is_dense(x) ? x : x.resolve_conj().resolve_neg().contiguous();
}

at::DimVector with_length(at::IntArrayRef shape, int64_t dim, int64_t length) {
  at::DimVector result(shape.begin(), shape.end());
  result[dim] = length;
  return result;
}

int64_t values_with_length(at::IntArrayRef shape, int64_t dim, int64_t length) {
  return c10::multiply_integers(with_length(shape, dim, length));
}

Tensor in_format(const Tensor& x, at::MemoryFormat format) {
  if (format == at::MemoryFormat::Contiguous) return x;
  return at::empty(x.sizes(), x.options().memory_format(format)).copy_(x);
}

Tensor write_back(const Tensor& x, const Tensor& result) {
  if (!result.is_same(x)) return x.copy_(result);
  // Autograd must see the change, or it would differentiate with overwritten values.
  if (!x.is_inference()) x.unsafeGetTensorImpl()->bump_version();
  return x;
}

std::vector<int64_t> root_only_lengths(int root, int64_t length, int ranks) {
  std::vector<int64_t> lengths(ranks);
  lengths[root] = length;
  return lengths;
}

std::vector<int64_t> gather_numbers(CallContext& call, at::IntArrayRef numbers,
                                    at::IntArrayRef counts) {
  const Tensor mine = at::detail::empty_cpu({std::ssize(numbers)}, at::kLong);
  std::copy(numbers.begin(), numbers.end(), mine.data_ptr<int64_t>());
  const Tensor all = at::detail::empty_cpu({c10::sum_integers(counts)}, at::kLong);
  call.host().all_gather(call.fingerprint(), mine, all, {0, counts});
  return {all.data_ptr<int64_t>(), all.data_ptr<int64_t>() + all.numel()};
}

std::vector<int64_t> gather_number(CallContext& call, int64_t number) {
  return gather_numbers(call, {number}, std::vector<int64_t>(call.size(), 1));
}

Partition partition_to_join(CallContext& call, const OptionalPartition& given, int64_t length) {
  if (!given) return Partition::from_sizes(gather_number(call, length));
  check_partition_to_join(*given, length, call.rank(), call.size());
  return *given;
}

}  // namespace shardwise::detail
