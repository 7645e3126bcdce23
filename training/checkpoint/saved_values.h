#pragma once

#include "safetensors/reader.h"
#include "shardwise/training/checkpoint.h"
#include "training/checkpoint/writer.h"

// The user's own values, each as a tensor and the name of its type. Both throw `CheckpointError`.
namespace shardwise::detail {

void add_values(const CheckpointValues& values, SaveContents& contents);
CheckpointValues read_values(const SafetensorsReader& state, const Manifest& manifest);

}  // namespace shardwise::detail
