// Built in place of dropout_mask.cu when LibTorch has no CUDA.

#include "layers/dropout_mask.h"
#include "shardwise/errors.h"

namespace shardwise::detail {

void fill_mask_on_gpu(const MaskParams&) {
  throw Error("Dropout: this build of Shardwise takes only CPU tensors");
}

}  // namespace shardwise::detail
