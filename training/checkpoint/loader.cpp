#include "training/checkpoint/loader.h"

#include <ATen/MemoryOverlap.h>

#include <set>

#include "training/checkpoint/dtype_names.h"
#include "training/checkpoint/name_rules.h"
#include "training/checkpoint/slice_reader.h"
#include "util/row_blocks.h"
#include "util/text.h"

namespace shardwise::detail {
namespace {

std::string show(const TensorName& part) {
  return "`" + part.stored + (part.stored != part.name ? "` (as `" + part.name + "`)" : "`");
}

/// `Module::to(dtype)` casts integer buffers too, so one side of a load may have such a cast.
bool converts(at::ScalarType stored, const ModelTensor& tensor) {
  const auto ours = tensor.tensor.scalar_type();
  if (stored == ours || (at::isFloatingType(stored) && at::isFloatingType(ours))) return true;
  if (tensor.is_parameter) return false;
  if (at::isIntegralType(stored, /*includeBool=*/true)) return at::isFloatingType(ours);
  // Of other buffers, nothing says that the floats are whole numbers.
  return at::isFloatingType(stored) && tensor.name().ends_with("num_batches_tracked");
}

/// `x`, with a length of 1 along each dimension in which `expanded` repeats its values.
at::Tensor without_repeats(at::Tensor x, const at::Tensor& expanded) {
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (expanded.stride(dim) == 0 && x.size(dim) > 1) x = x.narrow(dim, 0, 1);
  }
  return x;
}

bool is_expanded(const at::Tensor& x) { return at::has_internal_overlap(x) == at::MemOverlap::Yes; }

}  // namespace

Loader::Loader(const SafetensorsReader& reader, std::vector<ModelTensor> tensors,
               const NameRules& names, const std::string& heading, const std::string& remedy)
    : reader_(reader), tensors_(std::move(tensors)) {
  std::map<std::string, Parts> sources;
  std::vector<std::string> stored_names;
  for (const auto& entry : reader_.tensors()) {
    stored_names.push_back(entry.first);
    if (const auto part = names.to_model(entry.first)) sources[part->name].push_back(*part);
  }
  names.note_loaded(stored_names);
  constexpr std::string_view kScaleSuffix = "_scale";
  for (const ModelTensor& tensor : tensors_) {
    const std::string& name = tensor.name();
    if (name.ends_with(kScaleSuffix))
      scales_[name.substr(0, name.size() - kScaleSuffix.size())] = &tensor;
  }
  std::set<const ModelTensor*> computed;  // buffers, which follow all the parameters
  for (const ModelTensor& tensor : tensors_) {
    if (computed.contains(&tensor)) {
      chosen_.emplace_back();
      continue;
    }
    // A tied tensor may be there in full under each of its names.
    std::vector<Parts> copies;
    bool wanted = false;
    for (const std::string& name : tensor.names) {
      auto node = sources.extract(name);
      if (names.to_file(name).empty()) continue;
      wanted = true;
      if (node) copies.push_back(std::move(node.mapped()));
    }
    if (copies.empty() && wanted) add_problem("missing", "`" + tensor.name() + "`");
    const auto fitting = std::count_if(copies.begin(), copies.end(),
                                       [&](const auto& copy) { return fits(tensor, copy); });
    if (fitting > 1 && fitting == std::ssize(copies)) check_tie(tensor, copies);
    chosen_.push_back(copies.empty() ? Parts{} : copies.front());
    if (const ModelTensor* scales = scales_to_compute(tensor, chosen_.back())) {
      computed.insert(scales);
      Parts floats = std::exchange(chosen_.back(), {});
      if (tensor.is_here())
        quantizing_.emplace_back(reader_, tensor, scales->tensor, std::move(floats));
    }
  }
  for (const auto& entry : sources) {
    for (const TensorName& part : entry.second) add_problem("extra", show(part));
  }
  if (!problems_.empty()) throw CheckpointError(heading + list_problems() + "\n" + remedy);
}

const ModelTensor* Loader::scales_to_compute(const ModelTensor& tensor, const Parts& parts) const {
  const auto scales = scales_.find(tensor.name());
  if (tensor.tensor.scalar_type() != at::kChar || tensor.tensor.dim() != 2 ||
      !tensor.is_parameter || scales == scales_.end() || parts.empty())
    return nullptr;
  const bool are_floats = std::ranges::all_of(parts, [&](const TensorName& part) {
    const auto dtype = scalar_type_of(reader_.tensors().at(part.stored).dtype);
    return dtype && at::isFloatingType(*dtype);
  });
  return are_floats ? scales->second : nullptr;
}

void Loader::load() const {
  for (const QuantizingReader& weight : quantizing_) weight.load();
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (chosen_[i].empty() || !tensors_[i].is_here()) continue;
    const at::Tensor& local = tensors_[i].tensor;
    if (is_expanded(local)) {
      without_repeats(local, local).copy_(without_repeats(read(tensors_[i], chosen_[i]), local));
    } else {
      fill(local, tensors_[i], chosen_[i]);
    }
  }
}

at::Tensor Loader::read(const ModelTensor& tensor, const Parts& parts) const {
  at::Tensor values = at::empty(tensor.tensor.sizes(), tensor.tensor.dtype());
  fill(values, tensor, parts);
  return values;
}

void Loader::fill(const at::Tensor& local, const ModelTensor& tensor, const Parts& parts) const {
  for (const TensorName& part : parts) read_slices(reader_, part, local, tensor.placement);
}

bool Loader::add_problem(const std::string& kind, const std::string& text) {
  problems_[kind].push_back(text);
  return false;
}

bool Loader::fits(const ModelTensor& tensor, const Parts& parts) {
  if (tensor.tensor.layout() != at::kStrided) {
    return add_problem("sparse in the model, so it cannot be filled", "`" + tensor.name() + "`");
  }
  const auto whole = tensor.whole_shape();
  const int64_t rows = whole.empty() ? 1 : whole[0];
  std::multimap<int64_t, int64_t> spans;  // first row to length
  for (const TensorName& part : parts) {
    const auto& stored = reader_.tensors().at(part.stored);
    const auto dtype = scalar_type_of(stored.dtype);
    const auto ours = tensor.tensor.scalar_type();
    if (!dtype || !(converts(*dtype, tensor) || scales_to_compute(tensor, parts) != nullptr)) {
      return add_problem("of another dtype",
                         concat(show(part), " is ", stored.dtype, ", not ", ours));
    }
    auto shape = stored.shape;
    if (part.transpose) std::reverse(shape.begin(), shape.end());
    auto expected = whole;
    if (part.first_row && !shape.empty() && !whole.empty()) expected[0] = shape[0];
    const bool possible =
        !(part.transpose && shape.size() != 2) && !(part.first_row && shape.empty());
    if (shape != expected || !possible) {
      return add_problem("misshapen", concat(show(part), " is ", at::IntArrayRef(shape),
                                             part.transpose ? " once transposed" : "",
                                             ", but the model has ", at::IntArrayRef(whole)));
    }
    spans.emplace(part.first_row.value_or(0), shape.empty() ? 1 : shape[0]);
  }
  int64_t covered = 0;
  for (const auto& [first, length] : spans) {
    covered = first == covered && length <= rows - covered ? first + length : -1;
    if (covered < 0) break;
  }
  if (covered == rows) return !is_expanded(tensor.tensor) || repeats_alike(tensor, parts);
  return add_problem("misshapen",
                     concat("the ", parts.size(), " tensors given for `", parts[0].name,
                            "` do not fill its ", rows, " rows exactly once"));
}

bool Loader::repeats_alike(const ModelTensor& tensor, const Parts& parts) {
  const at::Tensor values = read(tensor, parts);
  return values.equal(without_repeats(values, tensor.tensor).expand_as(values)) ||
         add_problem("expanded in the model, but not in the file; register a clone() of it",
                     "`" + tensor.name() + "`");
}

bool Loader::are_equal(const ModelTensor& tensor, const Parts& one, const Parts& other) const {
  const at::Tensor local = at::atleast_1d(tensor.tensor.detach());
  if (local.numel() == 0) return true;
  const int64_t step = rows_in_a_block(local[0].numel());
  bool are_same = true;  // all of it is read in any case, so that the checksums add up
  for (int64_t first = 0; first < local.size(0); first += step) {
    const auto block_of = [&](const Parts& parts) {
      const auto dtype =
          scales_to_compute(tensor, one) != nullptr ? at::kFloat : local.scalar_type();
      at::Tensor block = at::empty(local.slice(0, first, first + step).sizes(), dtype);
      for (const TensorName& part : parts)
        read_slices(reader_, part, block, tensor.placement, first);
      return block;
    };
    are_same &= block_of(one).equal(block_of(other));
  }
  return are_same;
}

void Loader::check_tie(const ModelTensor& tensor, const std::vector<Parts>& copies) {
  for (size_t i = 1; i < copies.size(); ++i) {
    if (are_equal(tensor, copies[0], copies[i])) continue;
    add_problem("tied in the model, but different",
                show(copies[0][0]) + " and " + show(copies[i][0]));
  }
}

std::string Loader::list_problems() const {
  constexpr size_t kMaxListed = 20;
  std::string text;
  for (auto [kind, list] : problems_) {
    text += concat("\n  ", kind, " (", list.size(), "):");
    if (list.size() > kMaxListed) {
      list.resize(kMaxListed);
      list.emplace_back("...");
    }
    text += "\n    " + join(list, "\n    ");
  }
  return text;
}

}  // namespace shardwise::detail
