#pragma once

#include "layers/model/model_tensors.h"
#include "safetensors/manifest.h"

namespace shardwise::detail {

/// Keeps a run that has diverged from replacing a good checkpoint. Only parameters and running
/// statistics count: other buffers, such as masks, may rightly hold NaN or infinities.
class DivergenceCheck {
 public:
  /// Looks at some of the values of `source`, as this rank writes them.
  void add(const ModelTensor& source, const at::Tensor& values);
  /// Shares the findings. All ranks call it.
  void gather(const ProcessGroupManager& groups);

  void record_in(Manifest& manifest) const;
  /// Throws `CheckpointError` if the save must not replace `present`.
  void check_replaces(const Manifest& present) const;

 private:
  // The name of the first such tensor.
  std::string with_nan_;
  std::string with_infinity_;
};

}  // namespace shardwise::detail
