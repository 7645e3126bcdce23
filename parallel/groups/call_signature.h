#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <string_view>

#include "shardwise/parallel/reduce_op.h"
#include "transport/fingerprint.h"

namespace shardwise::detail {

/// What a rank is calling: all that must be the same on every rank of the group.
struct CallSignature {
  /// In `shape`, a length that may differ between ranks.
  static constexpr int64_t kAny = -1;

  std::string_view operation;
  /// The primitive, layer, parameter or bucket on whose behalf the call is made.
  std::string caller = {};
  std::optional<at::ScalarType> dtype = {};
  c10::DeviceType device = c10::kCPU;
  std::optional<at::DimVector> shape = {};
  at::DimVector dims = {};
  at::DimVector lengths = {};  // of every partition involved
  std::optional<int> root = {};
  std::optional<ReduceOp> op = {};
  std::string contents = {};  // anything else
  /// Why this rank cannot make the call. It meets the others all the same, so that all fail.
  std::string invalid_argument = {};

  /// Never `kUnchecked`.
  Fingerprint fingerprint() const;
  std::string describe() const;
};

/// While it lives, this thread's calls are made on behalf of `name`. Scopes nest.
class CallScope {
 public:
  explicit CallScope(std::string_view name);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope();

  static const std::string& current();

 private:
  size_t outer_length_;
};

}  // namespace shardwise::detail
