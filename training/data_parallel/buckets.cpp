#include "training/data_parallel/buckets.h"

#include <ATen/Functions.h>
#include <c10/util/accumulate.h>

#include <unordered_set>

#include "layers/gradient_dtype.h"
#include "layers/model/weight_layers.h"
#include "parallel/collectives/sparse_sum.h"
#include "parallel/groups/call_signature.h"
#include "parallel/sharding/split.h"
#include "shardwise/parallel/collectives.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

/// Without overlap, a bucket only has to be large enough to make a call's fixed cost small.
constexpr int64_t kPlainBucketBytes = 4 << 20;
constexpr int64_t kShmBucketBytes = 64 << 10;

std::string bucket_key(const ModelTensor& entry) {
  std::string key = concat(gradient_dtype(entry.tensor), " ", entry.tensor.device());
  for (const Split& split : entry.placement) key += " " + split.group.name();
  if (entry.stages) key += " " + join(entry.stages->holders);
  return key;
}

/// A shard's size if the split were even, which is the same number on every rank.
int64_t typical_bytes(const ModelTensor& entry) {
  int64_t values = c10::multiply_integers(entry.whole_shape());
  for (const Split& split : entry.placement) values /= split.group.size();
  return values * static_cast<int64_t>(at::elementSize(gradient_dtype(entry.tensor)));
}

/// The parameter's own gradient, made dense first if it is sparse or missing.
const at::Tensor& dense_gradient(const at::Tensor& parameter) {
  const GradientKind kind = gradient_kind(parameter);
  if (kind == GradientKind::None) parameter.mutable_grad() = zero_gradient(parameter);
  if (kind == GradientKind::Sparse) parameter.mutable_grad() = parameter.grad().to_dense();
  return parameter.grad();
}

void reduce_sparse(const at::Tensor& parameter, const Group& group, ReduceOp op) {
  at::Tensor& gradient = parameter.mutable_grad();
  const int64_t sparse_dims =
      all_reduce(at::scalar_tensor(gradient.defined() ? gradient.sparse_dim() : 0, at::kLong),
                 group, ReduceOp::Max)
          .item<int64_t>();
  if (!gradient.defined()) {
    gradient = at::empty({0}, gradient_options(parameter).layout(at::kSparse));
    gradient.sparse_resize_and_clear_(parameter.sizes(), sparse_dims,
                                      parameter.dim() - sparse_dims);
  }
  gradient = sparse_sum(gradient, group);
  if (op == ReduceOp::Mean) gradient.div_(group.size());
}

}  // namespace

Parameters replicated_over_data(ModuleRef model, const ProcessGroupManager& groups) {
  reject_id_dependent_options(model.get(), groups.data());
  Parameters parameters = model_parameters(model);
  std::unordered_set<const c10::TensorImpl*> fully_sharded;
  for (const WeightLayer& layer : weight_layers(model.get())) {
    if (layer.sharded->is_split_over_data())
      fully_sharded.insert(layer.weight.unsafeGetTensorImpl());
  }
  for (ModelTensor& entry : parameters) {
    entry.is_fully_sharded = fully_sharded.contains(entry.tensor.unsafeGetTensorImpl());
    if (entry.is_fully_sharded || groups.data().size() == 1 ||
        entry.replicas(groups).spans(groups.data()))
      continue;
    throw ConfigError(concat("`", entry.name(), "` is split over `data` (",
                             describe(entry.placement),
                             "), so its gradient cannot be averaged there; split it over a model "
                             "axis, such as `tensor`"));
  }
  return parameters;
}

GradientKind gradient_kind(const at::Tensor& parameter) {
  if (!parameter.requires_grad() || !parameter.grad().defined()) return GradientKind::None;
  return parameter.grad().is_sparse() ? GradientKind::Sparse : GradientKind::Dense;
}

std::vector<Bucket> Bucket::plan(const Parameters& parameters, const std::vector<bool>& wanted,
                                 int64_t bucket_bytes) {
  struct OpenBucket {
    size_t bucket;
    int64_t bytes;
  };
  std::map<std::string, OpenBucket> open;
  std::vector<Bucket> buckets;
  for (size_t index = parameters.size(); index-- > 0;) {
    if (!wanted[index]) continue;
    const int64_t bytes = typical_bytes(parameters[index]);
    if (bytes > bucket_bytes) {  // the open bucket stays open for the small ones around it
      buckets.emplace_back().members_.push_back(index);
      continue;
    }
    auto [current, is_new] = open.try_emplace(bucket_key(parameters[index]));
    if (is_new || current->second.bytes + bytes > bucket_bytes) {
      current->second = {buckets.size(), 0};
      buckets.emplace_back();
    }
    buckets[current->second.bucket].members_.push_back(index);
    current->second.bytes += bytes;
  }
  std::sort(buckets.begin(), buckets.end(), [](const Bucket& one, const Bucket& other) {
    return one.members_.back() > other.members_.back();
  });

  for (Bucket& bucket : buckets) {
    std::string contents;
    for (const size_t index : bucket.members_) {
      const at::Tensor& tensor = parameters[index].tensor;
      contents += concat(parameters[index].name(), tensor.name(), tensor.sizes());
    }
    const size_t others = bucket.members_.size() - 1;
    bucket.label_ =
        concat("the bucket of `", parameters[bucket.members_.back()].name(), "`",
               others > 0 ? concat(" and ", others, " more") : "", " (hash of names and shapes ",
               std::hex, CallSignature{.operation = contents}.fingerprint() >> 32, ")");
  }
  return buckets;
}

const at::Tensor& Bucket::pack(const Parameters& parameters) {
  const c10::NoGradGuard no_grad;
  if (!flat_.defined()) {
    int64_t values = 0;
    for (const size_t index : members_) values += parameters[index].tensor.numel();
    flat_ = at::empty({values}, gradient_options(parameters[members_.front()].tensor));
  }
  int64_t offset = 0;
  for (const size_t index : members_) {
    const at::Tensor& parameter = parameters[index].tensor;
    const at::Tensor slot = flat_.narrow(0, offset, parameter.numel()).view(parameter.sizes());
    offset += parameter.numel();
    const GradientKind gradient = gradient_kind(parameter);
    if (gradient == GradientKind::Dense) {
      slot.copy_(parameter.grad());
    } else {
      slot.zero_();
      if (gradient == GradientKind::Sparse) slot.add_(parameter.grad());
    }
  }
  return flat_;
}

void Bucket::unpack(const Parameters& parameters, const std::vector<GradientKind>& agreed) const {
  const c10::NoGradGuard no_grad;
  int64_t offset = 0;
  for (const size_t index : members_) {
    const at::Tensor& parameter = parameters[index].tensor;
    const at::Tensor slot = flat_.narrow(0, offset, parameter.numel()).view(parameter.sizes());
    offset += parameter.numel();
    if (agreed[index] != GradientKind::Dense) continue;
    if (gradient_kind(parameter) != GradientKind::Dense)
      parameter.mutable_grad() = at::empty_like(parameter, gradient_options(parameter));
    parameter.mutable_grad().copy_(slot);
  }
}

void reduce_gradients(const Parameters& parameters, const std::vector<GradientKind>& agreed,
                      const Group& group, ReduceOp op) {
  std::vector<bool> dense;
  dense.reserve(agreed.size());
  for (const GradientKind gradient : agreed) dense.push_back(gradient == GradientKind::Dense);
  for (Bucket& planned : Bucket::plan(
           parameters, dense, group.backend() == "shm" ? kShmBucketBytes : kPlainBucketBytes)) {
    Bucket bucket = std::move(planned);  // so that one flat tensor exists at a time
    const CallScope caller(bucket.label());
    if (bucket.members().size() == 1) {
      all_reduce_(dense_gradient(parameters[bucket.members()[0]].tensor), group, op);
      continue;
    }
    all_reduce_(bucket.pack(parameters), group, op);
    bucket.unpack(parameters, agreed);
  }
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (agreed[index] != GradientKind::Sparse) continue;
    const CallScope caller(parameters[index].name());
    reduce_sparse(parameters[index].tensor, group, op);
  }
}

}  // namespace shardwise::detail
