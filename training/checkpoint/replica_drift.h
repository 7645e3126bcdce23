#pragma once

#include "layers/model/model_tensors.h"

namespace shardwise::detail {

/// `x` as a contiguous tensor on the CPU. It is not copied if it already is one.
at::Tensor packed_on_host(const at::Tensor& x);
std::string_view bytes_of_packed(const at::Tensor& packed);

/// For each tensor, the first world rank whose replica differs from the first replica, or 0. Only
/// hashes travel. All ranks call it, and get the same result.
std::vector<int> find_drifted_ranks(const std::vector<ModelTensor>& tensors,
                                    const ProcessGroupManager& groups);

}  // namespace shardwise::detail
