// Stands in for layers/dropout_mask.cu. The function that computes the mask is the real one.

#include "layers/dropout_mask.h"

#include "simulated_gpu/device/memory.h"

namespace shardwise::detail {

void fill_mask_on_gpu(const MaskParams& params) {
  const auto on_host = []<typename Value>(Value*& address) {
    address = static_cast<Value*>(simulated::host_address(address));
  };
  MaskParams translated = params;
  on_host(translated.row_starts);
  on_host(translated.column_offsets);
  on_host(translated.keep);
  fill_mask(translated, 0, params.rows * params.columns);
}

}  // namespace shardwise::detail
