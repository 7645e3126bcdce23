#pragma once

#include "settings.h"

namespace lm {

/// While it lives, Ctrl-C and SIGTERM only ask the training loop to stop.
class StopSignal {
 public:
  explicit StopSignal(const sw::ProcessGroupManager& groups);
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  ~StopSignal();

  /// The signal that any rank has got, or 0. All ranks call it.
  int received() const;

 private:
  const sw::ProcessGroupManager& groups_;
};

}  // namespace lm
