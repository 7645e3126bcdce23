#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <memory>
#include <string_view>

#include "util/text.h"

namespace shardwise::detail {

/// The size of any tensor's values, or 0 if it is undefined.
inline int64_t value_bytes(const at::Tensor& x) {
  return x.defined() ? x.numel() * x.element_size() : 0;
}

/// A span in LibTorch's profiler, named "shardwise::NAME [GROUP, BYTES bytes]". It formats
/// nothing unless a profiler is on.
class TraceSpan {
 public:
  TraceSpan(std::string_view name, std::string_view group, int64_t bytes) {
    begin(name, " [", group, ", ", bytes, " bytes]");
  }
  /// A pipeline's span: "shardwise::NAME [stage STAGE, micro-batch INDEX]".
  TraceSpan(std::string_view name, int stage, int micro_batch) {
    begin(name, " [stage ", stage, ", micro-batch ", micro_batch, "]");
  }

 private:
  template <typename... Parts>
  void begin(const Parts&... parts) {
    if (auto callbacks = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) [[unlikely]] {
      record_ = std::make_unique<at::RecordFunction>(std::move(*callbacks));
      const std::string text = concat("shardwise::", parts...);
      record_->before(std::string_view(text));
    }
  }

  std::unique_ptr<at::RecordFunction> record_;
};

}  // namespace shardwise::detail
