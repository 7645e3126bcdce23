#include "parallel/collectives/arguments.h"

#include <ATen/Functions.h>

namespace shardwise::detail {
namespace {

void check_ranks(const Partition& given, int ranks) {
  require(std::ssize(given.sizes()) == ranks, "the partition ", given, " is for ",
          given.sizes().size(), " ranks, but the group has ", ranks, "; make it for this group");
}

}  // namespace

void check_tensor(const at::Tensor& x) {
  require(x.defined(), "the tensor is undefined; a rank without data passes an empty tensor");
  require(x.layout() == at::kStrided && !x.is_nested() && !x.is_quantized() && !x.is_meta(),
          "the tensor is sparse, nested, quantized or without storage; pass a dense one");
}

int64_t wrap_dim(int64_t dim, at::IntArrayRef shape) {
  const auto dims = std::ssize(shape);
  require(dims > 0, "a 0-dim tensor cannot be split or joined; unsqueeze it first");
  require(dim >= -dims && dim < dims, "dim ", dim, " is out of range for the shape ", shape,
          "; give ", -dims, " to ", dims - 1);
  return dim < 0 ? dim + dims : dim;
}

Partition partition_to_split(const OptionalPartition& given, int64_t length, int ranks) {
  if (!given) return Partition::even(length, ranks);
  check_ranks(*given, ranks);
  require(given->total() == length, "the partition ", *given, " covers ", given->total(),
          ", but the dimension is ", length, " long; make them agree");
  return *given;
}

void check_partition_to_join(const Partition& given, int64_t length, int rank, int ranks) {
  check_ranks(given, ranks);
  require(given.size(rank) == length, "the partition ", given, " gives rank ", rank,
          " a length of ", given.size(rank), ", but its tensor has ", length,
          "; make the partition from the whole tensor's length, or with Partition::of");
}

void check_indices(const at::Tensor& indices, int64_t count, const char* what) {
  if (indices.numel() == 0) return;
  const auto is_valid = [&](int64_t index) { return index >= 0 && index < count; };
  // The usual case, without the dispatcher, which would cost more than a small lookup does.
  if (indices.is_cpu() && indices.is_contiguous() && indices.scalar_type() == at::kLong) {
    const auto* first = indices.const_data_ptr<int64_t>();
    if (std::all_of(first, first + indices.numel(), is_valid)) return;
  }
  const auto [least, most] = at::aminmax(indices);
  if (!indices.is_cpu()) return at::_assert_async(least.ge(0).logical_and_(most.lt(count)));
  const auto worst = (least.item<int64_t>() < 0 ? least : most).item<int64_t>();
  require(is_valid(worst), "the ", what, " ", worst, " is out of range; give 0 to ", count - 1);
}

std::string_view gradient_note(const at::Tensor& x) {
  return x.defined() && x.requires_grad() && c10::GradMode::is_enabled()
             ? ""
             : "a tensor that needs no gradient";
}

at::MemoryFormat format_of(const at::Tensor& x) {
  if (x.dim() != 4 && x.dim() != 5) return at::MemoryFormat::Contiguous;
  if (x.numel() > 0) return x.suggest_memory_format();
  if (x.stride(1) != 1 || x.stride(-1) == 1) return at::MemoryFormat::Contiguous;
  return x.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
}

}  // namespace shardwise::detail
