#pragma once

#include "layers/model/model_tensors.h"
#include "parallel/groups/call_signature.h"
#include "parallel/groups/trace_span.h"
#include "shardwise/layers/label.h"

namespace shardwise::detail {

/// Calls the model's layers and parameters by their paths from now on. All ranks call it, though
/// it does not communicate.
void label_with_paths(ModuleRef model, const ProcessGroupManager& groups);

/// A layer's forward pass, as its calls and the profiler see it.
class LayerScope {
 public:
  LayerScope(const Label& label, const Group& group, const at::Tensor& input)
      : caller_(label.text()), span_(label.text(), group.name(), value_bytes(input)) {}

 private:
  CallScope caller_;
  TraceSpan span_;
};

}  // namespace shardwise::detail
