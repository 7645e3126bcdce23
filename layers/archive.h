#pragma once

#include <torch/nn/module.h>
#include <torch/serialize/archive.h>

#include "shardwise/layers/placement.h"

// Stock `torch::save` and `torch::load` see one rank's shards. These keep them from mixing those
// up.
namespace shardwise::detail {

/// Notes which part of the whole the archive's tensors are. A layer that is whole notes nothing.
void note_part(torch::serialize::OutputArchive& archive, const Split& split);

/// Throws `CheckpointError` unless the archive holds the same part, in the shapes that `layer` has.
void check_part(torch::serialize::InputArchive& archive, const torch::nn::Module& layer,
                const Split& split, const std::string& label);

}  // namespace shardwise::detail
