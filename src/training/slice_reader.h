#pragma once

#include <ATen/core/Tensor.h>

#include "safetensors/reader.h"
#include "shardwise/layers/placement.h"
#include "shardwise/training/safetensors.h"

namespace shardwise::detail {

/// LibTorch's dtype for one of the format's, if it has one.
std::optional<at::ScalarType> scalar_type_of(const std::string& dtype);

/// Copies what this rank holds of the file's tensor `stored` into `local`, a few megabytes at a
/// time. The shapes and the dtype have been checked.
void read_slices(const SafetensorsReader& reader, const std::string& stored,
                 const TensorName& target, const at::Tensor& local, const Placement& placement);

}  // namespace shardwise::detail
