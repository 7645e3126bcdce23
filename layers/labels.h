#pragma once

#include "parallel/groups/call_signature.h"
#include "parallel/groups/trace_span.h"
#include "shardwise/layers/label.h"

namespace shardwise::detail {

/// `name` the first time that it is asked for on `group`, and then "NAME #2", "NAME #3" and so on.
std::string distinct_name(const std::string& name, const Group& group);

/// Names a layer's forward pass in call signatures and in the profiler's trace.
class LayerScope {
 public:
  LayerScope(const Label& label, const Group& group, const at::Tensor& input)
      : caller_(label.text()), span_(label.text(), group.name(), value_bytes(input)) {}

 private:
  CallScope caller_;
  TraceSpan span_;
};

}  // namespace shardwise::detail
