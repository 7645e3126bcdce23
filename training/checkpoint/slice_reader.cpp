#include "training/checkpoint/slice_reader.h"

#include <ATen/Functions.h>

#include "parallel/sharding/split.h"
#include "training/checkpoint/dtype_names.h"

namespace shardwise::detail {
namespace {

constexpr int64_t kStagingBytes = 4 << 20;

/// One run along each dimension of the file's tensor.
using Box = std::vector<Run>;

class BoxReader {
 public:
  BoxReader(const SafetensorsReader& reader, const std::string& name)
      : reader_(reader),
        name_(name),
        shape_(reader.tensors().at(name).shape),
        dtype_(*scalar_type_of(reader.tensors().at(name).dtype)) {
    if (shape_.empty()) shape_ = {1};
  }

  /// Copies every combination of `runs`, having chosen `box` for the first dimensions.
  void copy(const std::vector<std::vector<Run>>& runs, const at::Tensor& to, Box box = {}) const {
    if (box.size() == runs.size()) return copy_box(box, to);
    const auto dim = std::ssize(box);
    box.emplace_back();
    for (const Run& run : runs[dim]) {
      box.back() = run;
      if (run.length > 0) copy(runs, to.narrow(dim, run.local, run.length), box);
    }
  }

 private:
  void copy_box(Box box, const at::Tensor& to) const {
    const int64_t row_bytes = to[0].numel() * static_cast<int64_t>(at::elementSize(dtype_));
    const int64_t rows = std::max<int64_t>(1, kStagingBytes / row_bytes);
    const int64_t first = box[0].whole;
    for (int64_t done = 0; done < to.size(0); done += rows) {
      const at::Tensor part = to.slice(0, done, done + rows);
      const bool direct = part.is_cpu() && part.is_contiguous() && part.scalar_type() == dtype_ &&
                          !part.is_conj() && !part.is_neg();
      const at::Tensor staged = direct ? part : at::empty(part.sizes(), dtype_);
      box[0] = {first + done, 0, part.size(0)};
      auto* next = static_cast<char*>(staged.data_ptr());
      read(box, 0, 0, next);
      if (!direct) part.copy_(staged);
    }
  }

  /// Reads the box from dimension `dim` on, within the file's sub-tensor number `outer`.
  void read(const Box& box, size_t dim, int64_t outer, char*& next) const {
    const int64_t start = outer * shape_[dim] + box[dim].whole;
    int64_t inner = 1;
    bool whole_inside = true;
    for (size_t later = dim + 1; later < box.size(); ++later) {
      inner *= shape_[later];
      whole_inside &= box[later].length == shape_[later];
    }
    if (!whole_inside) {
      for (int64_t i = 0; i < box[dim].length; ++i) read(box, dim + 1, start + i, next);
      return;
    }
    const uint64_t unit = inner * at::elementSize(dtype_);
    reader_.read(name_, start * unit, box[dim].length * unit, next);
    next += box[dim].length * unit;
  }

  const SafetensorsReader& reader_;
  const std::string& name_;
  std::vector<int64_t> shape_;
  at::ScalarType dtype_;
};

}  // namespace

at::Tensor read_whole(const SafetensorsReader& reader, const std::string& name) {
  const auto found = reader.tensors().find(name);
  const auto dtype =
      found == reader.tensors().end() ? std::nullopt : scalar_type_of(found->second.dtype);
  if (!dtype)
    throw CheckpointError("`" + name + "` is missing from the checkpoint, or has an unknown dtype");
  at::Tensor whole = at::empty(found->second.shape, *dtype);
  reader.read(name, 0, whole.nbytes(), whole.data_ptr());
  return whole;
}

void read_slices(const SafetensorsReader& reader, const TensorName& part, const at::Tensor& local,
                 const Placement& placement, int64_t first_local_row) {
  at::Tensor to = at::atleast_1d(local.detach());
  std::vector<std::vector<Run>> runs;
  runs.reserve(to.dim());
  for (int64_t dim = 0; dim < to.dim(); ++dim) {
    runs.push_back(runs_along(placement, dim, to.size(dim) + (dim == 0 ? first_local_row : 0)));
  }
  runs[0] = inverted(clip_runs(inverted(runs[0]), first_local_row, to.size(0)));

  if (part.first_row) {
    const int64_t rows = reader.tensors().at(part.stored).shape.at(part.transpose ? 1 : 0);
    runs[0] = clip_runs(runs[0], *part.first_row, rows);
  }
  if (part.transpose) {
    to = to.t();
    std::swap(runs[0], runs[1]);
  }
  BoxReader(reader, part.stored).copy(runs, to);
  // Autograd must see the change, or it would differentiate with overwritten values.
  if (!local.is_inference()) local.unsafeGetTensorImpl()->bump_version();
}

}  // namespace shardwise::detail
