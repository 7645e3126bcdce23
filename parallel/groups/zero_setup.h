#pragma once

#include <c10/util/Exception.h>

#include <atomic>

namespace shardwise::detail {

/// A layout only chooses the ZeRO stage, and the program has to set it up. This notices when it has
/// not.
class ZeroSetup {
 public:
  /// `stage` is 0 if there is nothing to split.
  explicit ZeroSetup(int64_t stage) : stage_(stage), is_settled_(stage == 0) {}

  void note_sharded_state() {
    if (stage_ == 1) is_settled_ = true;
  }
  void note_sharded_weights() {
    if (stage_ >= 2) is_settled_ = true;
  }
  /// It warns only once.
  void warn_if_missing() {
    if (is_settled_.exchange(true)) return;
    TORCH_WARN("the layout has `zero: ", stage_, "`, but the program has not called ",
               stage_ == 1 ? "sw::AdamW::shard_state, so every data rank keeps the whole optimizer "
                             "state"
                           : "sw::fully_shard, so every data rank keeps the whole weights");
  }

 private:
  int64_t stage_;
  std::atomic<bool> is_settled_;
};

}  // namespace shardwise::detail
