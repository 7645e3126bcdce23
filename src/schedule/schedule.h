#pragma once

#include <cstdint>
#include <string>
#include <vector>

// The order in which a pipeline's stages work. Nothing here uses tensors or ranks.
namespace shardwise::detail {

enum class ScheduleKind : uint8_t {
  ForwardOnly,
  /// 1F1B: after a warm-up, each stage alternates one forward pass and one backward pass.
  OneForwardOneBackward,
  /// ZB-H1: the same order, but a stage sends its input's gradient before it computes its weights'.
  ZeroBubble
};

/// For a valid `pipeline_schedule`.
inline ScheduleKind schedule_named(const std::string& name) {
  return name == "zero_bubble" ? ScheduleKind::ZeroBubble : ScheduleKind::OneForwardOneBackward;
}

/// One thing that a stage does for one micro-batch.
struct Action {
  enum Kind : uint8_t {
    Forward,
    Backward,  // as far as the gradient of the stage's input
    WeightGradient,
    SendActivations,
    ReceiveActivations,
    SendGradients,
    ReceiveGradients
  };
  Kind kind;
  int micro_batch;

  bool computes() const { return kind <= WeightGradient; }
  bool operator==(const Action&) const = default;
};

/// Each stage's actions, in order.
using Schedule = std::vector<std::vector<Action>>;

/// It cannot deadlock, even if each send waits for its receive. Every kind of action takes the
/// micro-batches in rising order.
Schedule make_schedule(ScheduleKind kind, int stages, int micro_batches);

}  // namespace shardwise::detail
