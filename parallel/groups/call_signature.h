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
  /// If set, the ranks compare this in place of `operation` and `caller`, which differ between a
  /// sender and its receiver.
  std::string_view compared_as = {};
  /// Why this rank cannot make the call. It still joins the comparison, so that all ranks throw.
  std::string invalid_argument = {};
  /// How many backward passes had thrown since the rank was last known to be in step with the
  /// group. Like the next, it is not part of `fingerprint`.
  int64_t unsettled_passes = 0;
  /// How many had thrown in all, if the call's success shows that the rank is in step; or else 0.
  int64_t passes_to_settle = 0;
  /// Whether it runs on the group's background thread. The ranks may differ in that.
  bool is_queued = false;

  /// Never `kUnchecked`.
  Fingerprint fingerprint() const;
  /// `usual` is the group's device, which needs no mention.
  std::string describe(c10::DeviceType usual) const;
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
