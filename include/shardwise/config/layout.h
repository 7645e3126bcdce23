#pragma once

#include <cstdint>
#include <filesystem>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace shardwise {

/// How the layers that match one pattern are split. Unset options keep the layer's default.
struct PlanEntry {
  std::string pattern;  ///< A dotted module path, in which `*` stands for one element.
  std::string style;    ///< "column", "row" or "vocab".
  /// The group that splits the layers: a mode, an axis or a named group.
  std::string group = "tensor";
  /// Column and row: the split dimension has this many equal pieces, such as attention heads. No
  /// piece is divided between ranks.
  std::optional<int64_t> pieces = {};
  /// Column: the weight is fused from parts in these proportions, such as q, k and v.
  std::vector<int64_t> segments = {};
  /// A column layer's input, or a row or vocab layer's output, is split along this dimension.
  std::optional<int64_t> sequence_dim = {};
  /// Column: give every rank the whole output.
  std::optional<bool> gather_output = {};
  /// Row: the input is this rank's shard. If false, every rank passes the whole input.
  std::optional<bool> input_is_parallel = {};
  /// A plan cannot add or drop a bias, so this must be what the layer has.
  std::optional<bool> bias = {};
  /// Column, in place of `pieces`: a number of pieces for each of the `segments`.
  std::vector<int64_t> segment_pieces = {};
};

/// A layout's `plan` section, in the file's order.
using Plan = std::vector<PlanEntry>;

/// How ranks are arranged and connected: the `parallel` section of a YAML file.
///
///     auto layout = sw::Layout::from_file("layout.yaml");
///     sw::Layout in_code{.tensor = 2};
struct Layout {
  /// As a size: whatever makes the sizes multiply to the number of ranks.
  static constexpr int64_t kAuto = -1;
  /// As `timeout_seconds`: wait for live ranks without limit.
  static constexpr double kNever = std::numeric_limits<double>::infinity();

  /// Copies of the model. Unset: `kAuto`, or 1 when another size is `kAuto`.
  std::optional<int64_t> data = {};
  /// Ranks that together hold one copy. Unset: tensor x axes x pipeline.
  std::optional<int64_t> model = {};
  /// Ranks that split a layer. Unset: model / (axes x pipeline), or 1.
  std::optional<int64_t> tensor = {};
  /// Further axes inside `model`. The first varies fastest as the rank number rises.
  std::vector<std::pair<std::string, int64_t>> axes = {};
  /// Named unions of axes; "data", "model" and "tensor" may be among them.
  std::map<std::string, std::vector<std::string>> groups = {};
  /// "auto", "shm", "gloo" or "nccl".
  std::string backend = "auto";
  /// "auto", "cpu", "cuda" or "cuda:N".
  std::string device = "auto";
  /// Let several ranks use one GPU. This is for tests: the ranks compete for its time.
  bool share_gpus = false;
  /// The longest that a rank waits for another.
  double timeout_seconds = 600;
  /// Sum 16-bit floats in float32 and round once. If false, a transport may round at every step.
  bool reduce_in_float32 = true;
  /// Check that all ranks make the same collective call, and throw `MismatchError` if they do not.
  bool check_calls = true;
  /// On Gloo and NCCL, overlap communication with computation, in column layers
  /// and in `DistributedDataParallel`.
  bool overlap = true;
  /// Which layers to split, and how. Nothing is split until it is passed to `parallelize`.
  Plan plan = {};

  /// "file:line" for each key that was read, such as "tensor" or "axes.h". Errors quote it, so
  /// erase a key's entry if you change its value.
  std::map<std::string, std::string> origins = {};

  /// The ZeRO stage, from 0 to 3. From 1, `AdamW::shard_state` splits the optimizer's state over
  /// `data`. From 2, `fully_shard` splits weights and gradients too. At 3, backward gathers each
  /// weight again, so that only one or two layers are whole at a time.
  int64_t zero = 0;

  /// The number of pipeline stages, at most 64. It is part of `model`. Unset: 1.
  std::optional<int64_t> pipeline = {};
  /// "1f1b" or "zero_bubble".
  std::string pipeline_schedule = "1f1b";
  /// How many layers each stage gets. Empty: the stages are balanced by the layers' costs.
  std::vector<int64_t> pipeline_layers = {};

  /// Reads a YAML file of at most 1 MB. Throws `ConfigError` with the file, line and remedy.
  static Layout from_file(const std::filesystem::path& path);
  /// Reads YAML text, as `from_file` does.
  static Layout from_yaml(const std::string& text);
};

}  // namespace shardwise
