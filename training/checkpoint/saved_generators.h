#pragma once

#include "safetensors/reader.h"
#include "training/checkpoint/writer.h"

// The RNG state in a checkpoint: one state if all ranks have the same, and otherwise each rank's.
namespace shardwise::detail {

/// All ranks call it.
void add_generators(const ProcessGroupManager& groups, SaveContents& contents);

class GeneratorLoader {
 public:
  /// Checks this rank's states, and changes nothing. Throws `CheckpointError`.
  GeneratorLoader(const SafetensorsReader& state, const ProcessGroupManager& groups);

  /// Warns if the ranks' own states were saved on another layout.
  void load() const;

 private:
  void choose(const SafetensorsReader& state, c10::Device device,
              const ProcessGroupManager& groups);

  std::vector<std::pair<c10::Device, at::Tensor>> states_;
  bool is_exact_ = true;
};

}  // namespace shardwise::detail
