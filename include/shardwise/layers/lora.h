#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/layers/module_ref.h"

namespace shardwise {

/// Which layers get LoRA adapters, and of what size.
struct LoraEntry {
  /// A dotted module path, in which `*` stands for one element and a final `**` for all the rest.
  std::string pattern;
  /// The inner size of B and A, from 1 to 65536.
  int64_t rank;
  /// The adapter's output is scaled by `alpha / rank`. Unset, it is the rank.
  std::optional<double> alpha = {};
  /// Only this one of a fused layer's `segments` gets an adapter, counted from 0.
  std::optional<int64_t> segment = {};
  /// Each segment of a fused layer gets an adapter of its own. If false, all share one.
  bool per_segment = true;
};

/// Adds the parameters `lora_a` and `lora_b` to the matching Linear layers, and freezes all other
/// parameters but earlier adapters. A is drawn as in PEFT, the same on every layout under one seed.
/// B is zero, so the output does not change yet. Both are float32, or float64 in such a model.
///
/// All ranks call it: after `parallelize`, and before `sync_parameters`, the optimizer and a
/// `DistributedDataParallel`. If the plan does not fit, it throws `ConfigError` and changes
/// nothing.
///
///     sw::add_lora(model, {{"blocks.*.attention.*", 8, 16}});
void add_lora(ModuleRef model, const std::vector<LoraEntry>& plan);

/// Adds each adapter's product to its layer's weight, and removes the adapter. An int8 weight is
/// quantized again. The parameters stay frozen. All ranks call it.
void merge_lora(ModuleRef model);

/// A module of only the model's adapters: the same tensors, under the same names. Pass it to `save`
/// and `load` for a checkpoint without the frozen weights.
std::shared_ptr<torch::nn::Module> lora_adapters(ModuleRef model);

}  // namespace shardwise
