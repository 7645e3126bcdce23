#pragma once

#include <ATen/core/Tensor.h>

#include "shardwise/layers/placement.h"

namespace shardwise {

/// This rank's part of a split dimension with its halo: the `before` indices in front of it and the
/// `after` behind it, from whichever ranks hold them. Past the ends it has zeros or, if `periodic`,
/// the values of the far side. A halo may be wider than a neighbour, and a part may be empty.
///
/// All ranks of the split's group call it. Backward adds each halo's gradient to its owner's. Call
/// it once for each split dimension, and the later calls bring the corners.
///
///     auto padded = sw::halo_exchange(tile, rows, 1, 1);  // two rows more than `tile`
at::Tensor halo_exchange(const at::Tensor& x, const Split& split, int64_t before, int64_t after,
                         bool periodic = false);

}  // namespace shardwise
