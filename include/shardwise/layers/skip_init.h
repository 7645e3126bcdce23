#pragma once

namespace shardwise {

/// A guard under which the linear and embedding layers that this thread builds are not initialized,
/// and leave their memory untouched. A model that is too large for one rank can thus be built,
/// split and then loaded. Using a layer that was never filled is an error.
///
///     auto model = [] { sw::SkipInit skip; return Model(); }();
class SkipInit {
 public:
  /// Starts skipping on this thread. Guards may nest.
  SkipInit();
  SkipInit(const SkipInit&) = delete;
  SkipInit& operator=(const SkipInit&) = delete;
  /// Once the last guard has ended, new layers are initialized again.
  ~SkipInit();

  /// Whether this thread has a guard, so that your own modules can skip initialization too.
  static bool is_active();
};

}  // namespace shardwise
