// Moves an adapter's tensors between our fused, split layers and PEFT's whole ones.

#include "shardwise/models/adapter.h"

#include <ATen/ATen.h>

#include "adapters/adapter_config.h"
#include "first_rank.h"
#include "folder.h"
#include "shardwise/layers/model_state.h"
#include "shardwise/training/safetensors.h"

namespace shardwise::models {
namespace {

namespace fs = std::filesystem;
using at::Tensor;
using detail::AdaptedTarget;
using detail::AdapterTarget;
using Tensors = std::map<std::string, Tensor>;

/// PEFT saves the head's own weight along with an adapter on the head.
constexpr const char* kHeadWeight = "base_model.model.lm_head.base_layer.weight";

std::map<std::string, LinearBase*> linear_layers(const CausalLM& model) {
  std::map<std::string, LinearBase*> layers;
  for (const auto& item : model->named_modules("", /*include_self=*/false)) {
    if (auto* layer = dynamic_cast<LinearBase*>(item->get())) layers[item.key()] = layer;
  }
  return layers;
}

/// Whether this rank's rows of the head are those of `whole`, as far as 16 or 8 bits can tell.
bool has_weight(const LinearBase& head, const Tensor& whole) {
  if (head.weight.numel() == 0) return true;  // as on another stage
  const Tensor theirs =
      local_part(whole, head.placements().at("weight")).to(head.weight.device(), at::kFloat);
  const Tensor ours = head.weight.detach().to(at::kFloat);
  if (!head.weight_scale.defined()) return ours.allclose(theirs, 0x1p-7, 1e-6);
  const Tensor steps = head.weight_scale.unsqueeze(1);
  return (ours * steps - theirs).abs_().le(1.5 * steps).all().item<bool>();
}

/// Throws unless the file has exactly the tensors that the config calls for.
void check_tensors(Tensors left, const std::vector<AdaptedTarget>& adapted, const CausalLM& model,
                   const fs::path& file) {
  const auto refuse = [&](const auto&... parts) {
    throw CheckpointError(c10::str(file.string(), ": ", parts...));
  };
  const auto take = [&](const std::string& name, at::IntArrayRef shape) {
    const auto found = left.extract(name);
    if (!found)
      refuse("`", name, "` is missing, although ", detail::kAdapterConfig, " calls for it");
    if (found.mapped().sizes() != shape || !found.mapped().is_floating_point()) {
      refuse("`", name, "` is ", found.mapped().scalar_type(), " ", found.mapped().sizes(),
             ", but the model and ", detail::kAdapterConfig, " call for floats of ", shape,
             "; is it an adapter for another model?");
    }
  };
  for (const auto& [target, rank, alpha] : adapted) {
    take(target.tensor_name("lora_A"), {rank, target.in_features});
    take(target.tensor_name("lora_B"), {target.rows(), rank});
  }
  if (left.contains(kHeadWeight)) {
    const Tensor weight = left.at(kHeadWeight);
    take(kHeadWeight, {model->config.vocabulary, model->config.width});
    if (!has_weight(*model->head, weight))
      refuse("`", kHeadWeight, "` is not the model's own, and an adapter cannot replace a weight");
  }
  if (left.empty()) return;
  const std::string& name = left.begin()->first;
  refuse("`", name, "` is not supported: ",
         name.find("lora_embedding") != std::string::npos
             ? "only Linear layers take adapters"
             : "it is no A or B of the layers in `target_modules`");
}

/// Adds a target's A and B to `tensors`, from the whole `lora_a` and `lora_b` of its layer. Returns
/// nothing if it has no adapter.
std::optional<AdaptedTarget> extract(const AdapterTarget& target, const LinearBase& layer,
                                     const Tensor& lora_a, const Tensor& lora_b, Tensors& tensors) {
  std::vector<LoraBlock> blocks;
  std::vector<Tensor> as, bs;
  int64_t end = 0;
  for (const LoraBlock& block : layer.lora_blocks()) {
    end += block.rank;
    if (block.segment && target.segment && block.segment != target.segment) continue;
    const int64_t first = target.segment_starts.at(block.segment.value_or(0));
    const int64_t last =
        block.segment ? target.segment_starts.at(*block.segment + 1) : lora_b.size(0);
    const Tensor b = at::zeros({lora_b.size(0), block.rank}, lora_b.options());
    b.slice(0, first, last).copy_(lora_b.slice(0, first, last).slice(1, 0, block.rank));
    blocks.push_back(block);
    as.push_back(lora_a.slice(0, end - block.rank, end));
    bs.push_back(b.narrow(0, target.first_row(), target.rows()));
  }
  if (blocks.empty()) return std::nullopt;
  // Where transformers has one layer for several of our adapters, they become one of a higher rank.
  for (size_t i = 1; i < blocks.size(); ++i) bs[i].mul_(blocks[i].scale());
  if (blocks.size() > 1) bs[0].mul_(blocks[0].scale());
  const int64_t rank = (tensors[target.tensor_name("lora_A")] = at::cat(as)).size(0);
  tensors[target.tensor_name("lora_B")] = at::cat(bs, 1);
  return AdaptedTarget{target, rank,
                       blocks.size() > 1 ? static_cast<double>(rank) : blocks[0].alpha};
}

}  // namespace

bool has_adapter(const CausalLM& model) {
  return std::ranges::any_of(linear_layers(model),
                             [](const auto& entry) { return entry.second->lora_a.defined(); });
}

void load_adapter(const fs::path& folder, CausalLM& model) {
  const auto [adapted, has_dropout] = detail::read_adapter_config(folder, model->config);
  const fs::path file = folder / detail::kAdapterWeights;
  if (!fs::exists(file)) {
    throw CheckpointError("there is no " + file.string() +
                          "; have PEFT save the adapter with safe_serialization=True");
  }
  const Tensors tensors = read_safetensors(file);
  check_tensors(tensors, adapted, model, file);
  std::vector<LoraEntry> plan;
  std::map<std::string, std::vector<AdapterTarget>> by_layer;  // in the order of the segments
  for (const auto& [target, rank, alpha] : adapted) {
    plan.push_back(target.entry(rank, alpha));
    by_layer[target.ours].push_back(target);
  }
  add_lora(model, plan);

  const c10::NoGradGuard no_grad;
  const auto layers = linear_layers(model);
  for (const auto& [path, targets] : by_layer) {
    const LinearBase& layer = *layers.at(path);
    if (layer.lora_a.size(0) == 0) continue;  // it is on another stage
    std::vector<Tensor> as;
    const Tensor b =
        at::zeros({targets[0].segment_starts.back(), layer.lora_b.size(1)}, layer.lora_b.dtype());
    for (const AdapterTarget& target : targets) {
      as.push_back(tensors.at(target.tensor_name("lora_A")).to(b.dtype()));
      b.narrow(0, target.first_row(), target.rows())
          .narrow(1, 0, as.back().size(0))
          .copy_(tensors.at(target.tensor_name("lora_B")));
    }
    auto placements = layer.placements();
    layer.lora_a.copy_(local_part(at::cat(as), placements["lora_a"]));
    layer.lora_b.copy_(local_part(b, placements["lora_b"]));
  }
  if (has_dropout) model->config.dropout_keys.emplace_back("lora_dropout");
}

void save_adapter(const fs::path& folder, const CausalLM& model, const ProcessGroupManager& groups,
                  const std::string& base_model) {
  if (!has_adapter(model)) throw CheckpointError("save_adapter: the model has none; call add_lora");
  const auto layers = linear_layers(model);
  const auto whole = full_state(lora_adapters(model), groups);
  std::vector<AdaptedTarget> adapted;
  Tensors tensors;
  for (const AdapterTarget& target : detail::adapter_targets(model->config)) {
    const LinearBase& layer = *layers.at(target.ours);
    if (!layer.lora_a.defined()) continue;
    const Tensor lora_a = whole[target.ours + ".lora_a"].cpu();
    const Tensor lora_b = whole[target.ours + ".lora_b"].cpu();
    if (auto found = extract(target, layer, lora_a, lora_b, tensors))
      adapted.push_back(std::move(*found));
  }
  detail::on_first_rank(groups, [&] {
    fs::create_directories(folder);
    write_safetensors(folder / detail::kAdapterWeights, tensors);
    detail::write_json(folder / detail::kAdapterConfig,
                       detail::adapter_config_json(adapted, model->config, base_model));
  });
}

}  // namespace shardwise::models
