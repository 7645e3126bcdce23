#pragma once

#include "layers/model/model_tensors.h"
#include "safetensors/manifest.h"

namespace shardwise::detail {

/// Keeps a run that has diverged from replacing a good checkpoint. Only parameters count: buffers
/// such as masks rightly hold infinities.
class DivergenceCheck {
 public:
  /// Looks at some of the values of `source`, as this rank writes them.
  void add(const ModelTensor& source, const at::Tensor& values);
  /// Shares the findings. All ranks call it.
  void gather(const ProcessGroupManager& groups);

  bool is_finite() const { return with_nan_.empty() && with_infinity_.empty(); }
  /// Throws `CheckpointError` if the save must not replace `present`.
  void check_replaces(const Manifest& present) const;

 private:
  // The name of the first such parameter.
  std::string with_nan_;
  std::string with_infinity_;
};

}  // namespace shardwise::detail
