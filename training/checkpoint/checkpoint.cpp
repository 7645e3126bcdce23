#include "shardwise/training/checkpoint.h"

#include "layers/model/model_copies.h"
#include "layers/model/module_walk.h"
#include "layers/model/path_labels.h"
#include "parallel/groups/call_signature.h"
#include "shardwise/layers/linear.h"
#include "shardwise/parallel/collectives.h"
#include "training/checkpoint/all_ranks.h"
#include "training/checkpoint/name_rules.h"
#include "training/checkpoint/optimizer_state.h"
#include "training/checkpoint/saved_generators.h"
#include "training/checkpoint/saved_values.h"

namespace shardwise {
namespace detail {
namespace {

namespace fs = std::filesystem;
using torch::optim::Optimizer;

void check_filled(const std::string& prefix, const torch::nn::Module& module) {
  const auto* linear = dynamic_cast<const LinearBase*>(&module);
  const auto* table = dynamic_cast<const EmbeddingImpl*>(&module);
  if ((linear != nullptr && !linear->is_filled()) || (table != nullptr && !table->is_filled())) {
    throw CheckpointError("`" + prefix +
                          "weight` was built under SkipInit and never filled; load it first");
  }
}

void save_all(const fs::path& folder, ModuleRef model, const Optimizer* optimizer,
              const ProcessGroupManager& groups, const CheckpointValues& values,
              const std::optional<TensorNames>& export_names = {}) {
  const c10::NoGradGuard no_grad;
  barrier_on_all_axes(groups);
  SaveContents contents{.names = NameRules(export_names.value_or(TensorNames())),
                        .is_export = export_names.has_value()};
  on_all_ranks(groups, [&] {
    contents.weights = model_tensors(model);
    for_each_module(model.get(), check_filled);
    add_values(values, contents);
  });
  if (optimizer != nullptr) {
    add_optimizer(*optimizer, groups, contents);
    add_generators(groups, contents);
  }
  write_checkpoint(folder, contents, groups);
  for (const ModelTensor& weight : contents.weights) {
    const std::string shadowed = contents.names.find_shadowed(weight.name());
    if (shadowed.empty()) continue;
    TORCH_WARN("save_safetensors: ", shadowed);
    break;
  }
}

/// Throws if the ranks opened different checkpoints, as when a save replaced it in the meantime.
void check_same_save(const fs::path& path, const std::string& id,
                     const ProcessGroupManager& groups) {
  const std::string first = first_nonempty("id " + id, groups);
  on_all_ranks(groups, [&] {
    if (first == "id " + id) return;
    throw CheckpointError(path.string() +
                          " is another checkpoint than rank 0 sees; give all ranks one "
                          "folder, and do not save to it meanwhile");
  });
}

/// Adds up the checksums of the slices that the ranks have read, and compares them.
void check_slices(const SafetensorsReader& reader, const ProcessGroupManager& groups) {
  using Slices = SafetensorsReader::Slices;
  std::vector<Slices> slices = reader.slices_read();
  const at::Tensor totals =
      at::from_blob(slices.data(), {std::ssize(slices), sizeof(Slices) / 8}, at::kUInt64).clone();
  const CallScope caller("checksums");
  for (const Group& axis : groups.axes()) all_reduce_(totals, axis);
  std::copy_n(static_cast<const Slices*>(totals.data_ptr()), slices.size(), slices.begin());
  on_all_ranks(groups, [&] { reader.check_slices(slices); });
}

CheckpointValues load_all(const fs::path& path, ModuleRef model, Optimizer* optimizer,
                          const ProcessGroupManager& groups, const TensorNames& names,
                          const std::string& remedy) {
  const c10::NoGradGuard no_grad;
  barrier_on_all_axes(groups);
  const NameRules rules(names);
  std::optional<SafetensorsReader> weights;
  std::optional<SafetensorsReader> state;
  std::optional<Loader> for_model;
  std::optional<OptimizerLoader> for_optimizer;
  std::optional<GeneratorLoader> for_generators;
  CheckpointValues values;
  on_all_ranks(groups, [&] {
    const auto tensors = model_tensors(model);
    const Manifest& manifest = weights.emplace(path).manifest();
    for_model.emplace(*weights, tensors, rules, path.string() + " does not fit the model.", remedy);
    // The model alone needs none of the optimizer's files.
    FileMap needed = manifest.state;
    if (optimizer == nullptr)
      std::erase_if(needed, [](const auto& entry) { return !entry.first.starts_with("values."); });
    values = read_values(state.emplace(weights->folder(), needed), manifest);
    if (optimizer == nullptr) return;
    for_optimizer.emplace(*state, manifest, *optimizer, tensors);
    for_generators.emplace(*state, groups);
  });
  check_same_save(path, weights->manifest().id, groups);
  auto& quantizing = for_model->quantizing();
  on_all_ranks(groups, [&] { std::ranges::for_each(quantizing, &QuantizingReader::find_maxima); });
  std::ranges::for_each(quantizing, &QuantizingReader::reduce_maxima);
  on_all_ranks(groups, [&] {
    for_model->load();
    if (optimizer == nullptr) return;
    for_optimizer->load();
    for_generators->load();
  });
  check_slices(*weights, groups);
  if (optimizer != nullptr) check_slices(*state, groups);
  label_with_paths(model, groups);
  tell_dropouts_their_copy(model, groups.data());
  return values;
}

/// What `load` opens. Only the index of a checkpoint leads to its optimizer and values, so unlike
/// `load_safetensors` it passes over a model.safetensors beside it, but not in silence.
fs::path index_or_path(const fs::path& folder) {
  std::error_code unreadable;
  if (!fs::exists(folder / kSingleFileName, unreadable) || !has_checkpoint(folder)) return folder;
  TORCH_WARN("load: ", folder.string(), " also holds a ", kSingleFileName,
             ", which is not part of ",
             "the checkpoint and is not read; load_safetensors and transformers would read it.");
  return folder / kIndexName;
}

constexpr const char* kBuildAsBefore = "Build the model as it was when it was saved.";

}  // namespace
}  // namespace detail

void save(const std::filesystem::path& folder, ModuleRef model, const ProcessGroupManager& groups,
          const CheckpointValues& values) {
  const detail::CallScope caller("save");
  detail::save_all(folder, model, nullptr, groups, values);
}

void save(const std::filesystem::path& folder, ModuleRef model,
          const torch::optim::Optimizer& optimizer, const ProcessGroupManager& groups,
          const CheckpointValues& values) {
  const detail::CallScope caller("save with an optimizer");
  detail::save_all(folder, model, &optimizer, groups, values);
}

void save_safetensors(const std::filesystem::path& folder, ModuleRef model,
                      const ProcessGroupManager& groups, const TensorNames& names) {
  const detail::CallScope caller("save_safetensors");
  detail::save_all(folder, model, nullptr, groups, {}, names);
}

CheckpointValues load(const std::filesystem::path& folder, ModuleRef model,
                      const ProcessGroupManager& groups) {
  const detail::CallScope caller("load");
  return detail::load_all(detail::index_or_path(folder), model, nullptr, groups, {},
                          detail::kBuildAsBefore);
}

CheckpointValues load(const std::filesystem::path& folder, ModuleRef model,
                      torch::optim::Optimizer& optimizer, const ProcessGroupManager& groups) {
  const detail::CallScope caller("load with an optimizer");
  return detail::load_all(detail::index_or_path(folder), model, &optimizer, groups, {},
                          detail::kBuildAsBefore);
}

void load_safetensors(const std::filesystem::path& path, ModuleRef model,
                      const ProcessGroupManager& groups, const TensorNames& names) {
  const detail::CallScope caller("load_safetensors");
  detail::load_all(path, model, nullptr, groups, names,
                   "Check the model's sizes, or rename, transpose or skip tensors with `names`.");
}

bool has_checkpoint(const std::filesystem::path& folder) {
  // A folder that cannot be searched may well hold one, and `load` then says what is wrong.
  std::error_code error;
  return std::filesystem::exists(folder / detail::kIndexName, error) || error;
}

}  // namespace shardwise
