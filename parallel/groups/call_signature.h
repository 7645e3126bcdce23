#pragma once

#include <ATen/core/DimVector.h>
#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <string_view>

#include "shardwise/parallel/reduce_op.h"
#include "transport/fingerprint.h"

namespace shardwise::detail {

/// Everything about a collective call that must be the same on every rank of the group.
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
  /// Why this rank cannot make the call. It still joins the comparison, so that all ranks throw.
  std::string invalid_argument = {};
  /// How many backward passes had thrown when the call was made. It is not compared.
  int64_t failed_passes = 0;
  /// Whether the latest pass is one of them, so that the rank has not gone on to another step.
  bool latest_pass_failed = false;

  /// Never `kUnchecked`.
  Fingerprint fingerprint() const;
  std::string describe() const;
};

/// Adds `name` to the `caller` of every call that this thread makes in its lifetime. Scopes nest.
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
