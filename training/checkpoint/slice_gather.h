#pragma once

#include "layers/model/model_tensors.h"

namespace shardwise::detail {

/// A box within a whole tensor.
struct Slice {
  std::vector<int64_t> starts;
  std::vector<int64_t> lengths;
};

/// Gathers `slice` on the world rank `writer`, from the replica that `writer` is part of. The other
/// ranks get an undefined tensor. All ranks call it, and those of other replicas return at once.
at::Tensor gather_slice(const ModelTensor& tensor, const Slice& slice, int writer,
                        const ProcessGroupManager& groups);

}  // namespace shardwise::detail
