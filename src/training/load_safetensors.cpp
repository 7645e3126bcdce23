#include <ATen/Functions.h>

#include "layers/model_tensors.h"
#include "layers/split.h"
#include "parallel/call.h"
#include "shardwise/training/safetensors.h"
#include "training/slice_reader.h"
#include "util/text.h"

namespace shardwise {
namespace {

using detail::concat;
using detail::ModelTensor;

struct Source {
  std::string stored;
  TensorName target;
};

/// Matches a file's tensors with a model's, and notes all that is wrong.
class Loader {
 public:
  Loader(const std::filesystem::path& path, std::vector<ModelTensor> tensors,
         const TensorNames& names)
      : reader_(path), tensors_(std::move(tensors)) {
    std::map<std::string, std::vector<Source>> sources;
    for (const auto& entry : reader_.tensors()) {
      const auto target = names ? names(entry.first) : TensorName{entry.first};
      if (target) sources[target->name].push_back({entry.first, *target});
    }
    for (const ModelTensor& tensor : tensors_) {
      // A tied tensor may be there in full under each of its names.
      std::vector<std::vector<Source>> copies;
      for (const std::string& name : tensor.names) {
        if (auto node = sources.extract(name)) copies.push_back(std::move(node.mapped()));
      }
      if (copies.empty()) problems_["missing"].push_back("`" + tensor.name() + "`");
      const auto fitting = std::count_if(copies.begin(), copies.end(),
                                         [&](const auto& copy) { return fits(tensor, copy); });
      if (fitting > 1 && fitting == std::ssize(copies)) check_tie(tensor, copies);
      chosen_.push_back(copies.empty() ? std::vector<Source>{} : copies.front());
    }
    for (const auto& entry : sources) {
      for (const Source& source : entry.second) problems_["extra"].push_back(show(source));
    }
    if (!problems_.empty()) throw CheckpointError(report(path));
  }

  void load() const {
    for (size_t i = 0; i < tensors_.size(); ++i) fill(tensors_[i].tensor, tensors_[i], chosen_[i]);
  }

 private:
  static std::string show(const Source& source) {
    const bool renamed = source.stored != source.target.name;
    return "`" + source.stored + (renamed ? "` (as `" + source.target.name + "`)" : "`");
  }

  void fill(const at::Tensor& local, const ModelTensor& tensor,
            const std::vector<Source>& parts) const {
    for (const Source& part : parts) {
      detail::read_slices(reader_, part.stored, part.target, local, tensor.placement);
    }
  }

  bool misfit(const std::string& kind, const std::string& text) {
    problems_[kind].push_back(text);
    return false;
  }

  /// Whether `parts` make up exactly the whole tensor.
  bool fits(const ModelTensor& tensor, const std::vector<Source>& parts) {
    const auto whole = detail::whole_shape(tensor.tensor.sizes(), tensor.placement);
    const int64_t rows = whole.empty() ? 1 : whole[0];
    std::multimap<int64_t, int64_t> spans;  // first row to length
    for (const Source& part : parts) {
      const auto& stored = reader_.tensors().at(part.stored);
      const auto dtype = detail::scalar_type_of(stored.dtype);
      const auto ours = tensor.tensor.scalar_type();
      if (!dtype || (dtype != ours && !(at::isFloatingType(*dtype) && at::isFloatingType(ours)))) {
        return misfit("of another dtype", concat(show(part), " is ", stored.dtype, ", not ", ours));
      }
      auto shape = stored.shape;
      if (part.target.transpose) std::reverse(shape.begin(), shape.end());
      auto expected = whole;
      if (part.target.first_row && !shape.empty() && !whole.empty()) expected[0] = shape[0];
      const bool possible = !(part.target.transpose && shape.size() != 2) &&
                            !(part.target.first_row && shape.empty());
      if (shape != expected || !possible) {
        return misfit("misshapen", concat(show(part), " is ", at::IntArrayRef(shape),
                                          part.target.transpose ? " once transposed" : "",
                                          ", but the model has ", at::IntArrayRef(whole)));
      }
      spans.emplace(part.target.first_row.value_or(0), shape.empty() ? 1 : shape[0]);
    }
    int64_t covered = 0;
    for (const auto& [first, length] : spans) covered = first == covered ? first + length : -1;
    if (covered == rows && spans.begin()->first == 0) return true;
    return misfit("misshapen",
                  concat("the ", parts.size(), " tensors given for `", parts[0].target.name,
                         "` do not fill its ", rows, " rows exactly once"));
  }

  void check_tie(const ModelTensor& tensor, const std::vector<std::vector<Source>>& copies) {
    const auto read = [&](const std::vector<Source>& parts) {
      at::Tensor values = at::empty(tensor.tensor.sizes(), tensor.tensor.dtype());
      fill(values, tensor, parts);
      return values;
    };
    const at::Tensor first = read(copies[0]);
    for (size_t i = 1; i < copies.size(); ++i) {
      if (first.equal(read(copies[i]))) continue;
      misfit("tied in the model, but different", show(copies[0][0]) + " and " + show(copies[i][0]));
    }
  }

  std::string report(const std::filesystem::path& path) const {
    constexpr size_t kMostListed = 20;
    std::string text = path.string() + " does not fit the model.";
    for (auto [kind, list] : problems_) {
      text += concat("\n  ", kind, " (", list.size(), "):");
      if (list.size() > kMostListed) {
        list.resize(kMostListed);
        list.emplace_back("...");
      }
      text += "\n    " + detail::join(list, "\n    ");
    }
    return text + "\nCheck the model's sizes, or rename, transpose or skip tensors with `names`.";
  }

  detail::SafetensorsReader reader_;
  std::vector<ModelTensor> tensors_;
  std::vector<std::vector<Source>> chosen_;  // for each of tensors_
  std::map<std::string, std::vector<std::string>> problems_;
};

/// Throws on all ranks if `step` throws a `CheckpointError` on any.
template <typename Step>
void on_all_ranks(const ProcessGroupManager& groups, Step step) {
  std::string problem;
  try {
    step();
  } catch (const CheckpointError& error) {
    problem = concat("load_safetensors (rank ", groups.world().rank(), "): ", error.what());
  }
  problem = detail::first_finding(problem, groups);
  if (!problem.empty()) throw CheckpointError(problem);
}

}  // namespace

void load_safetensors(const std::filesystem::path& path, ModuleRef model,
                      const ProcessGroupManager& groups, const TensorNames& names) {
  const detail::Caller caller("load_safetensors");
  std::optional<Loader> loader;
  on_all_ranks(groups, [&] { loader.emplace(path, detail::model_tensors(model), names); });
  on_all_ranks(groups, [&] { loader->load(); });
}

}  // namespace shardwise
