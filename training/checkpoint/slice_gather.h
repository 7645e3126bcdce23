#pragma once

#include "layers/model/model_tensors.h"

namespace shardwise::detail {

/// A box within a whole tensor.
struct Slice {
  std::vector<int64_t> starts;
  std::vector<int64_t> lengths;
};

/// That part of the whole tensor on the world rank `writer`, and an undefined tensor elsewhere. It
/// comes from the replica that `writer` is part of. All ranks call it; the others return at once.
at::Tensor gather_slice(const ModelTensor& tensor, const Slice& slice, int writer,
                        const ProcessGroupManager& groups);

}  // namespace shardwise::detail
