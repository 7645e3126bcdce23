#include "training/checkpoint/quantizing_reader.h"

#include "layers/int8_codes.h"
#include "shardwise/parallel/collectives.h"
#include "training/checkpoint/slice_reader.h"
#include "util/row_blocks.h"

namespace shardwise::detail {

QuantizingReader::QuantizingReader(const SafetensorsReader& reader, ModelTensor weight,
                                   at::Tensor scales, std::vector<TensorName> parts)
    : reader_(&reader),
      weight_(std::move(weight)),
      scales_(std::move(scales)),
      parts_(std::move(parts)) {}

void QuantizingReader::for_each_block(
    const std::function<void(int64_t, const at::Tensor&)>& visit) const {
  const int64_t rows = weight_.tensor.size(0);
  const int64_t step = std::min(rows, rows_in_a_block(weight_.tensor.size(1)));
  const at::Tensor buffer = at::empty({step, weight_.tensor.size(1)}, at::kFloat);
  for (int64_t first = 0; first < rows; first += step) {
    const at::Tensor block = buffer.slice(0, 0, rows - first);
    for (const TensorName& part : parts_)
      read_slices(*reader_, part, block, weight_.placement, first);
    visit(first, block.to(weight_.tensor.device()));
  }
}

void QuantizingReader::find_maxima() {
  if (weight_.placement.empty() || weight_.placement[0].dim == 0) return;
  maxima_ = at::empty_like(scales_);
  for_each_block([&](int64_t first, const at::Tensor& rows) {
    maxima_.narrow(0, first, rows.size(0)).copy_(row_maxima(rows));
  });
}

void QuantizingReader::reduce_maxima() const {
  if (maxima_.defined()) all_reduce_(maxima_, weight_.placement[0].group, ReduceOp::Max);
}

void QuantizingReader::load() const {
  for_each_block([&](int64_t first, const at::Tensor& rows) {
    const auto part = [&](const at::Tensor& x) { return x.narrow(0, first, rows.size(0)); };
    part(scales_).copy_(scales_of(maxima_.defined() ? part(maxima_) : row_maxima(rows)));
    encode_rows(part(weight_.tensor), rows, part(scales_));
  });
  // An empty shard's version must keep up with the others': see `DataShard`.
  if (!weight_.tensor.is_inference()) weight_.tensor.unsafeGetTensorImpl()->bump_version();
}

}  // namespace shardwise::detail
