#include "training/checkpoint/save_plan.h"

#include <set>

#include "safetensors/save_folder.h"
#include "training/checkpoint/dtype_names.h"
#include "training/checkpoint/name_rules.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

constexpr int64_t kChunkBytes = 4 << 20;

/// The source's dimensions in the order in which the file has them.
std::vector<int64_t> stored_dims(const SaveItem& item) {
  std::vector<int64_t> dims(item.slice.lengths.size());
  std::iota(dims.begin(), dims.end(), 0);
  if (item.transpose) std::reverse(dims.begin(), dims.end());
  return dims;
}

void add_parts(const ModelTensor& source, const std::vector<TensorName>& targets,
               std::vector<SaveItem>& all) {
  for (size_t i = 0; i < targets.size(); ++i) {
    SaveItem part = whole_item(source, targets[i].stored, false);
    auto& [starts, lengths] = part.slice;
    part.transpose = targets[i].transpose;
    if (part.transpose && lengths.size() != 2) {
      throw CheckpointError("`" + source.name() +
                            "` is not a matrix, so it cannot be transposed; correct `names`");
    }
    if (const auto first = targets[i].first_row) {
      if (lengths.empty() || targets.front().first_row != 0 ||
          *targets.back().first_row > lengths[0]) {
        throw CheckpointError("the parts of `" + source.name() +
                              "` must start at row 0 and lie within it; correct `names`");
      }
      starts[0] = *first;
      lengths[0] = (i + 1 < targets.size() ? *targets[i + 1].first_row : lengths[0]) - *first;
    }
    all.push_back(std::move(part));
  }
}

/// Splits along the file's first dimension longer than 1, so each chunk is contiguous in the file.
void add_chunks(const SaveItem& item, std::vector<Chunk>& chunks) {
  if (item.bytes() == 0) return;
  const auto dims = stored_dims(item);
  const auto dim = std::find_if(dims.begin(), dims.end(),
                                [&](int64_t one) { return item.slice.lengths[one] > 1; });
  if (dim == dims.end()) return chunks.push_back({&item, item.slice, 0});
  const int64_t rows = item.slice.lengths[*dim];
  const int64_t row_bytes = item.bytes() / rows;
  const int64_t step = std::max<int64_t>(1, kChunkBytes / row_bytes);
  for (int64_t row = 0; row < rows; row += step) {
    Slice slice = item.slice;
    slice.starts[*dim] += row;
    slice.lengths[*dim] = std::min(step, rows - row);
    chunks.push_back({&item, std::move(slice), static_cast<uint64_t>(row * row_bytes)});
  }
}

/// The writers' ranks, stage by stage. Each stage has as many, spread over its hosts, and starts
/// with its lowest rank.
std::vector<int> writer_ranks(const ProcessGroupManager& groups) {
  const int stages = groups.pipeline().size();
  std::vector<std::vector<int>> by_stage(stages);
  for (const int rank : groups.world().ranks())
    by_stage[index_along(groups.pipeline(), rank)].push_back(rank);
  std::vector<int> writers;
  for (const std::vector<int>& ranks : by_stage) {
    const size_t count = std::min<size_t>(ranks.size(), kMaxWriters / stages);
    for (size_t i = 0; i < count; ++i) writers.push_back(ranks[i * ranks.size() / count]);
  }
  return writers;
}

}  // namespace

std::map<std::string, StoredTensor> lay_out(std::vector<const SaveItem*> items) {
  // The widest elements first, so that every tensor is aligned.
  std::stable_sort(items.begin(), items.end(), [](const SaveItem* one, const SaveItem* other) {
    return one->source.tensor.element_size() > other->source.tensor.element_size();
  });
  std::map<std::string, StoredTensor> entries;
  uint64_t end = 0;
  for (const SaveItem* item : items) {
    StoredTensor& entry = entries[item->stored];
    entry = {*stored_dtype_of(item->source.tensor.scalar_type()),
             {},
             end,
             end + item->bytes(),
             Checksum()};
    for (const int64_t dim : stored_dims(*item)) entry.shape.push_back(item->slice.lengths[dim]);
    end = entry.end;
  }
  return entries;
}

int64_t SaveItem::bytes() const {
  return c10::multiply_integers(slice.lengths) * source.tensor.element_size();
}

SaveItem whole_item(const ModelTensor& source, const std::string& stored, bool is_state) {
  const at::Tensor& values = source.tensor;
  if (values.layout() != at::kStrided || values.is_nested() || values.is_meta()) {
    throw CheckpointError("`" + source.name() +
                          "` is sparse, nested or without storage; make it dense");
  }
  if (!stored_dtype_of(values.scalar_type())) {
    throw CheckpointError(concat("`", source.name(), "` is ", values.scalar_type(),
                                 ", which safetensors cannot hold; keep it in another dtype"));
  }
  const auto shape = source.whole_shape();
  return {source, stored, {std::vector<int64_t>(shape.size()), shape}, false, is_state};
}

std::vector<SaveItem> list_items(const SaveContents& contents, Manifest& manifest) {
  std::vector<SaveItem> all;
  for (const ModelTensor& weight : contents.weights) {
    std::string written;
    for (const std::string& name : weight.names) {
      const auto targets = contents.names.to_file(name);
      if (targets.empty()) continue;
      if (written.empty()) {
        add_parts(weight, targets, all);
        written = targets.front().stored;
      } else if (targets.front().stored != written) {
        manifest.tied[targets.front().stored] = written;
      }
    }
  }
  std::set<std::string> names = {"__metadata__"};
  for (const SaveItem& item : all) {
    if (!names.insert(item.stored).second) {
      throw CheckpointError("the name `" + item.stored + "` is taken, so `" + item.source.name() +
                            "` needs another");
    }
  }
  for (const ModelTensor& state : contents.state)
    all.push_back(whole_item(state, state.name(), true));
  return all;
}

std::vector<WriterPlan> plan_writers(const std::vector<SaveItem>& items,
                                     const ProcessGroupManager& groups, Manifest& manifest) {
  const std::vector<int> ranks = writer_ranks(groups);
  const int64_t count = std::ssize(ranks);
  const int64_t in_a_stage = count / groups.pipeline().size();
  std::vector<std::vector<const SaveItem*>> shares(count);
  std::vector<int64_t> loads(count);
  for (const SaveItem& item : items) {
    const auto& stages = item.source.stages;
    const auto first = loads.begin() + (stages ? stages->holders.front() * in_a_stage : 0);
    const int64_t choices = item.from_first_rank ? 1 : stages ? in_a_stage : count;
    const auto writer = std::min_element(first, first + choices) - loads.begin();
    shares[writer].push_back(&item);
    loads[writer] += item.bytes();
    (item.is_state ? manifest.state : manifest.weights)[item.stored] =
        saved_file_name(manifest.id, static_cast<int>(writer), item.is_state);
    if (!item.is_state) manifest.weight_bytes += item.bytes();
  }

  std::vector<WriterPlan> plans;
  for (int writer = 0; writer < count; ++writer) {
    WriterPlan plan{ranks[writer]};
    for (const bool is_state : {false, true}) {
      std::vector<const SaveItem*> in_file = shares[writer];
      std::erase_if(in_file, [&](const SaveItem* item) { return item->is_state != is_state; });
      plan.files.at(is_state ? 1 : 0) = lay_out(in_file);
    }
    for (const SaveItem* item : shares[writer]) add_chunks(*item, plan.chunks);
    plans.push_back(std::move(plan));
  }
  return plans;
}

}  // namespace shardwise::detail
